"""The compute kernel set: turns a Schedule and a Target into a Program, with no driver open."""
