"""Replays Programs on a driver. It imports no kernel."""
