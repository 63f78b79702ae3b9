"""These modules define a job and read it from YAML."""
