"""Writing a dataset out as a file for each sample, for code that expects that."""
