"""The config's data, opened: for training, and for the commands that prepare or show it."""
