"""Assigning a dataset's groups to parts."""
