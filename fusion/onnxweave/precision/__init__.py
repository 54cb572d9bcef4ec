"""Converts an fp32 model to fp16. docs/precision.md gives the rules."""
