"""The reports of `inspect`, as lines for a person to read."""
