"""YAML -> a validated, frozen config. No torch."""
