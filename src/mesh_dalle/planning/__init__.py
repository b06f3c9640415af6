"""A training step as a TPU program, made without a TPU."""
