"""Which configs a sweep tries, and in which order."""
