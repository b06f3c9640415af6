"""From a config to checkpoints: meshes, model functions, the estimator and the run directory."""
