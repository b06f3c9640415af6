"""The training, evaluation and prediction steps on a mesh, with the optimizer and its schedules."""
