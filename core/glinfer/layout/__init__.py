"""Texture layouts."""
