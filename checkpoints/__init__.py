"""This package saves, finds, verifies and exports training state."""
