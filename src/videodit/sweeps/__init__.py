"""Sweeps: several runs from one command.

`parse` reads the command. `sweep` feeds the `Runner` with every combination of its values, or has
`search` feed it with the trials that a Hydra sweeper plugin proposes.
"""
