"""Private. Reads models.toml and sample files into validated, frozen data."""
