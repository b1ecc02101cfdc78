"""Model families. A family is a folder here and a YAML in `configs/hydra/model`."""
