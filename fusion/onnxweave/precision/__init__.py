"""Converts an fp32 model to fp16. docs/reference/fp16.md gives the rules."""
