"""`videodit quantize`: post-training quantization of a model on its own samples."""
