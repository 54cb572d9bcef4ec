"""The weaver on all pairs of seven kinds of kernel. See docs/reference/pairs.md."""
