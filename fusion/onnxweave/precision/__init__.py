"""Converts an fp32 model to fp16. docs/concepts/precision.md gives the rules."""
