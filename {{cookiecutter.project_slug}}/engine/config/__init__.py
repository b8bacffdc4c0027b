"""Turning YAML into a validated, frozen config. No torch."""
