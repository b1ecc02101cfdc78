"""The `videodit` command."""
