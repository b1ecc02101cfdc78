"""Sweeps: several runs from one command, on a grid or as a sweeper plugin proposes them."""
