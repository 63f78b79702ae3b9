"""These modules connect the ranks and combine their gradients."""
