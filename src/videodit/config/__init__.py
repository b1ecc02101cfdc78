"""From Hydra's YAML and overrides to typed, frozen specs."""
