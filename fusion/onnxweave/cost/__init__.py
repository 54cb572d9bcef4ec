"""The one model of time: a table of GPUs, and the microseconds that a launch takes on each."""
