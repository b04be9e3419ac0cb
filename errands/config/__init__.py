"""Settings from the environment, and errands.toml."""
