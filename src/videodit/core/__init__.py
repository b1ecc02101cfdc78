"""Types and maths that every other package shares."""
