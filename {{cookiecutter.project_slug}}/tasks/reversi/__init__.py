"""Reversi: a DQN that learns by playing against itself."""

from tasks.reversi.task import ReversiTask

__all__ = ["ReversiTask"]
