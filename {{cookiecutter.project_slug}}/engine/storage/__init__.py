"""Folders, atomic files, locks, curves and logs. No torch."""
