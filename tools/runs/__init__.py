"""These commands each work on one run."""
