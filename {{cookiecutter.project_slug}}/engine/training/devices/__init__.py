"""Choosing devices, talking to the other ranks, and running out of memory."""
