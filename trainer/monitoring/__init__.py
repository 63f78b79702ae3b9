"""These modules measure a run and show how it is going."""
