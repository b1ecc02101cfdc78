"""Experiments behind the figures in the docs. Each module says how to run it."""
