"""Turns a schedule into textures and draws, as plain data. Nothing here needs a GL context."""
