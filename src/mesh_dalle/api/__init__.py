"""`train_on`, `build_dataset` and `train`, for Python programs and for the commands."""
