"""Recognising the dataset layouts of other trainers, and listing their samples."""
