"""From a plan to the code and the launch plans that ship."""
