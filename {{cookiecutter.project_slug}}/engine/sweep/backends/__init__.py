"""Where a sweep's trials run, and how many at a time."""
