"""Configs: their keys, how they are found and read, and the mesh that one asks for. No TensorFlow."""
