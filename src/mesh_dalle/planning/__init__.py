"""What a training step costs on a TPU, from the TPU compiler, without a TPU."""
