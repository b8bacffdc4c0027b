"""Tasks from before `engine.atomic_write` import it from here, under this name."""

from engine import atomic_write as replacing

__all__ = ["replacing"]
