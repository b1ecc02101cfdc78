"""Sampling: the denoising loop, its solvers, guidance and step caches."""
