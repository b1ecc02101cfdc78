"""What a run keeps, on a disk or in an object store, and where a launch picks up from it."""
