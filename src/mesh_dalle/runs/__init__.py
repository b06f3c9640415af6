"""What training stores: checkpoints, run folders, exports and logs."""
