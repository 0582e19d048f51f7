"""Runs graphs: plans each stretch of nodes once, and replays it while its guards hold."""
