"""Reads a model into ordered graphs of nodes."""
