"""Decoding, writing, drawing and comparing video, images and sound."""
