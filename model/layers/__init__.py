"""Architectures are built from these pieces."""
