"""Games against fixed opponents."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tasks.reversi import board
from tasks.reversi.board import Actions, Boards
from tasks.reversi.games import Games

# Positions, and a uniform draw for each -> actions.
Player = Callable[[Boards, Boards, NDArray[np.float64]], Actions]


def random_player(own: Boards, other: Boards, draws: NDArray[np.float64]) -> Actions:
    return board.random_actions(board.legal_squares(own, other), draws)


def greedy_player(own: Boards, other: Boards, draws: NDArray[np.float64]) -> Actions:
    """Flips the most discs; of equal moves, a random one."""
    game, square = np.nonzero(board.bits(board.legal_squares(own, other)))
    discs = np.zeros((len(own), 64), np.int8)
    discs[game, square] = board.count(board.play(own[game], other[game], square)[1])
    best = (discs == discs.max(axis=1, keepdims=True)) & (discs > 0)
    return board.random_actions(np.bitwise_or.reduce(best * board.DISC[:64], axis=1), draws)


def play_match(
    player: Player, opponent: Player, count: int, rng: np.random.Generator, opening: int = 0
) -> NDArray[np.int8]:
    """The player's lead in discs in each game. It is black in every other one.

    The first `opening` moves are random, or two players that never vary would repeat one game.
    """
    games, leads = Games(count), np.zeros(count, np.int8)
    running, to_move = np.ones(count, bool), np.arange(count) % 2 == 0
    while running.any():
        draws = rng.random(count)
        actions = board.random_actions(games.legal, draws)  # also for the games that are over
        for who, turn in ((player, running & to_move), (opponent, running & ~to_move)):
            if opening <= 0 and turn.any():
                actions[turn] = who(games.own[turn], games.other[turn], draws[turn])
        ended, lead = games.step(actions)
        leads = np.where(running & ended, np.where(to_move, lead, -lead), leads)
        running, to_move, opening = running & ~ended, ~to_move, opening - 1
    return leads
