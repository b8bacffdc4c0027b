"""Worked examples, one file each. `make task NAME=mine FROM=vae` copies one into tasks/."""
