"""The two models. They see named dimensions, and nothing of devices, estimator modes or files."""
