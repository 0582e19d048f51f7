"""The compute kernel set."""
