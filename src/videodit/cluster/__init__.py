"""The processes of a run: where each stands, how they start, and how they talk."""
