"""This package reads sources, tokenizes them, orders the documents and puts in probes."""
