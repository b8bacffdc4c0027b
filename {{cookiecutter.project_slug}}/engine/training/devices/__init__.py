"""Choosing devices, the strategies for several, precision, and running out of memory."""
