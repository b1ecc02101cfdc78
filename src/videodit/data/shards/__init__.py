"""Tars and TFRecord files: their indexes, and reading one sample from them."""
