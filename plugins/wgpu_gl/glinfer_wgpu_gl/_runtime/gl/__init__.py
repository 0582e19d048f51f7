"""The backends `gl` and `gles`."""
