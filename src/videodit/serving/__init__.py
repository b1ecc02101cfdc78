"""Using a model after training: exporting, sampling, evaluating and comparing."""
