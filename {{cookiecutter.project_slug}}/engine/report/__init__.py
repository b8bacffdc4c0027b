"""The HTML page for a run or a sweep. No torch."""
