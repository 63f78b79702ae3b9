"""Saving, finding, verifying and exporting training state."""
