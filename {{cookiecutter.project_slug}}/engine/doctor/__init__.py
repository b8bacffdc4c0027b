"""What doctor.py finds out about a run: why a step went wrong, and where the time goes."""
