"""The shipped job files."""
