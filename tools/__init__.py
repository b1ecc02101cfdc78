"""Scripts for the checkout, which `make` runs."""
