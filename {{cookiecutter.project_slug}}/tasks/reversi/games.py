"""The environment: many games, stepped together."""

import numpy as np
from numpy.typing import NDArray

from tasks.reversi import board
from tasks.reversi.board import Actions


class Games:
    def __init__(self, count: int) -> None:
        self.own = np.full(count, board.BLACK_START)
        self.other = np.full(count, board.WHITE_START)
        self.legal = board.legal_squares(self.own, self.other)
        self._first_moves = self.legal[0]

    def step(self, actions: Actions) -> tuple[NDArray[np.bool_], NDArray[np.int8]]:
        """Returns which games have ended, and in those the lead in discs of the player who moved.

        They start again at once.
        """
        illegal = np.where(self.legal, self.legal & board.DISC[actions] == 0, actions != board.PASS)
        if illegal.any():
            raise ValueError(f"The action in game {illegal.argmax()} is not legal.")
        own, other = board.play(self.own, self.other, actions)
        legal = board.legal_squares(own, other)
        ended, lead = legal == 0, np.zeros(len(own), np.int8)
        if ended.any():  # unless the other player can move after this one's pass
            ended[ended] = board.legal_squares(other[ended], own[ended]) == 0
            lead[ended] = board.count(other[ended]) - board.count(own[ended])
            own[ended], other[ended] = board.BLACK_START, board.WHITE_START
            legal[ended] = self._first_moves
        self.own, self.other, self.legal = own, other, legal
        return ended, lead
