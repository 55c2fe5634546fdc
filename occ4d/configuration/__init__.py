"""The config catalogue, and the resolver from a file and overrides to a final config."""
