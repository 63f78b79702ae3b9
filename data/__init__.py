"""Sources, tokens, their order, and probes."""
