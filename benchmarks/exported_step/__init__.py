"""An exported training step, for timing on any accelerator that JAX drives."""
