# The published score is of every block linear in NVFP4, with dense attention.
layers: all
