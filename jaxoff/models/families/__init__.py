"""A file for each family."""
