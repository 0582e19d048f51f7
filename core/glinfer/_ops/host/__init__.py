"""Operators that do not belong on a GPU. Each function's docstring is the reason that is reported."""
