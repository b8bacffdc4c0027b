"""Running a task: the loop, the optimizer step, loaders, checkpoints and ranks."""
