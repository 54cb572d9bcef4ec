"""Plants faults in kernels and rewrites, and counts those that verification catches."""
