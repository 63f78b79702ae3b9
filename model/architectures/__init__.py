"""Each file here defines one architecture as ordinary torch modules."""
