"""Submitting Slurm jobs, running inside one, and asking the queue. No torch."""
