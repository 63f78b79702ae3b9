"""These modules open a run, keep its folder, and close it."""
