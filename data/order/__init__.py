"""These modules put documents in order, hold some out, and pack the rest into batches."""
