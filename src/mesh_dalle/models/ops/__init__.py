"""Per-device kernels and the layers made of them. Only these may ask whether XLA will compile the step."""
