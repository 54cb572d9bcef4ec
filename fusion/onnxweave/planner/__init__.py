"""Chooses what shares a launch, and whose kernel computes it."""
