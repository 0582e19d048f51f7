"""Replays draws on a real context."""
