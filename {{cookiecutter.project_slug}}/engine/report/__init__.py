"""Tables and the HTML page, for a run, a sweep or many runs. No torch."""
