"""Recognising the dataset layouts of other trainers, and listing their samples.

`detect.py` is the entry point. Every layout gives a `Dataset`, which `data/pack.py` packs.
"""
