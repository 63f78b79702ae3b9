"""A job's settings, and the loop that runs it."""
