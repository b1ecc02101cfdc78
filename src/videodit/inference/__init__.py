"""Opening a saved model, calibrating it, and generating from it."""
