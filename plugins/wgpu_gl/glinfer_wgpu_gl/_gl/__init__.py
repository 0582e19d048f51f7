"""The `gl` backend."""
