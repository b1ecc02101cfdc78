"""Scoring generated video."""
