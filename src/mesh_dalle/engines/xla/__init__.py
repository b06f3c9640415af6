"""The steps as HLO, compiled and run by JAX: on TPUs of any generation, on GPUs and on the CPU."""
