"""Finds attention in any spelling, and writes it in another."""
