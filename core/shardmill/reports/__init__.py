"""The commands that only read a dataset, whatever its kind."""
