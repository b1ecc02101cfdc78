"""Turning Hydra's YAML files and overrides into typed, frozen specs."""
