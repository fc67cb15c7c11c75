"""Training a grid of runs."""
