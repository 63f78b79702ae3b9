"""These modules turn `data.source` into a list of files."""
