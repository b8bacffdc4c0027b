"""The replay memory: a ring of packed boards on the CPU."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tasks.reversi.board import Actions, Boards

MOVE = np.dtype(
    [("own", "<u8"), ("other", "<u8"), ("action", "u1"), ("ended", "?"), ("lead", "i1")]
)


class Transitions(NamedTuple):
    own: Boards
    other: Boards
    actions: Actions
    moves: NDArray[np.int64]  # from this position to the next one here, or to the game's end
    ended: NDArray[np.bool_]
    lead: NDArray[np.int8]  # of whoever made the last of those moves, if it ended the game
    next_own: Boards
    next_other: Boards


class Replay:
    """A row holds one move of every game. A position's successor is the one below it."""

    def __init__(self, transitions: int, games: int) -> None:
        self.ring = np.zeros((transitions // games, games), MOVE)
        self.written = 0  # rows, ever

    def add(self, **fields: NDArray[Any]) -> None:
        row = self.ring[self.written % len(self.ring)]
        for name, values in fields.items():
            row[name] = values
        self.written += 1

    def sample(self, count: int, lookahead: int) -> Transitions:
        rows, games = self.ring.shape
        first = np.random.randint(max(0, self.written - rows), self.written - lookahead, count)
        game, each = np.random.randint(games, size=count), np.arange(count)
        path = self.ring[(first + np.arange(lookahead + 1)[:, None]) % rows, game]
        ended: Any = path["ended"][:-1].any(axis=0)
        moves = np.where(ended, path["ended"].argmax(axis=0) + 1, lookahead)
        start, lead, end = path[0], path["lead"][moves - 1, each], path[-1]
        return Transitions(
            start["own"],
            start["other"],
            start["action"],
            moves,
            ended,
            lead,
            end["own"],
            end["other"],
        )

    def state_dict(self) -> dict[str, Any]:
        filled = self.ring[: self.written]
        return {"ring": torch.from_numpy(filled.view(np.uint8)), "written": self.written}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.written = state["written"]
        self.ring[: self.written] = state["ring"].numpy().view(MOVE)
