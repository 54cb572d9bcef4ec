"""Changes to a model's operators that leave its results as they are."""
