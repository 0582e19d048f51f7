"""Branches, loops, recurrences and sequences.

Most have two contracts: a lowering, which puts the work in line, and a control contract, which drives it at run time.
"""
