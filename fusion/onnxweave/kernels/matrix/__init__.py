"""Kernels for products, convolutions and attention. docs/concepts/matrix.md describes them."""
