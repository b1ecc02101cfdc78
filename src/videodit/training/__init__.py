"""The training loop. This is the only package that uses Lightning."""
