"""This package reads a job and trains it."""
