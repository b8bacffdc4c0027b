"""Move lists, such as f5d6c3."""

import re
from typing import NamedTuple

import numpy as np

from engine import InputError
from tasks.reversi import board
from tasks.reversi.board import Boards

NAMES = [f"{column}{row}" for row in "12345678" for column in "abcdefgh"] + ["pass"]


class Position(NamedTuple):
    own: Boards  # of one game
    other: Boards
    colour: str  # to move

    def legal(self) -> list[int]:
        """Nothing once the game is over."""
        squares = board.legal_squares(self.own, self.other)
        is_over = not squares[0] and not board.legal_squares(self.other, self.own)[0]
        return [] if is_over else np.flatnonzero(board.action_mask(squares)).tolist()

    def after(self, action: int) -> "Position":
        own, other = board.play(self.own, self.other, np.array([action]))
        return Position(own, other, "white" if self.colour == "black" else "black")

    def result(self) -> dict[str, str | int]:
        """Return a finished game's winner, and the discs of each colour."""
        own, other = int(board.count(self.own)[0]), int(board.count(self.other)[0])
        black, white = (own, other) if self.colour == "black" else (other, own)
        winner = "black" if black > white else "white" if white > black else "draw"
        return {"winner": winner, "black_discs": black, "white_discs": white}


def read_moves(text: str) -> Position:
    """Case, spaces and commas do not matter. A pass may be written, or left out."""
    position = Position(np.array([board.BLACK_START]), np.array([board.WHITE_START]), "black")
    letters = re.sub(r"[\s,]", "", text.lower())
    moves = re.findall(r"pass|..?", "" if letters == "start" else letters)
    for number, move in enumerate(moves, 1):
        if move not in NAMES:
            raise InputError(f"{text}: move {number}, {move}, is not a square from a1 to h8.")
        if position.legal() == [board.PASS] and move != "pass":
            position = position.after(board.PASS)
        if NAMES.index(move) not in (legal := position.legal()):
            others = f"{position.colour} can play {', '.join(NAMES[each] for each in legal)}"
            why = others if legal else "the game is over"
            raise InputError(f"{text}: move {number}, {move}, is illegal: {why}.")
        position = position.after(NAMES.index(move))
    return position
