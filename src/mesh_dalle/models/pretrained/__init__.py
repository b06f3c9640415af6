"""Networks that others trained, rebuilt in Mesh-TensorFlow so that they can run inside a step."""
