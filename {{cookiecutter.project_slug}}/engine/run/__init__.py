"""The run folder: atomic files, the lock, the record and the metrics log. No torch."""
