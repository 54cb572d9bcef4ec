"""Times kernels and models on a GPU, and chooses by those times. See docs/concepts/tuning.md."""
