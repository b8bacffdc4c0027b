"""From a task's data sets to the batches of each step."""
