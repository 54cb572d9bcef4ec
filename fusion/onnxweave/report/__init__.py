"""The report: its fields, how they are filled in, and how they are printed."""
