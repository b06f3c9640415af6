"""The steps as `model_fn`s, run by `TPUEstimator`: on the CPU, on GPUs, and on TPUs with TensorFlow 2.15."""
