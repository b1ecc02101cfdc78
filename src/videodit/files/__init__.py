"""Plumbing for files, here or in an object store: reading, writing, locking and checking them."""
