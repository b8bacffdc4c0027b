"""Sweeps: the search space, samplers, the driver, results and the report. No torch."""
