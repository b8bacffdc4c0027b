"""Reversi: the environment beside OpenSpiel's, and what the shipped config learns.

The parts are steps (1 minute) and learning (12).
"""

import random
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyspiel

from comparison import in_turn, show
from scratch import harness, in_project, parse_arguments, timed

sys.path.insert(0, str(harness.TEMPLATE))

from tasks.reversi import board
from tasks.reversi.games import Games

GAMES, MOVES = 256, 600


def ours(observe: bool) -> None:
    games, rng = Games(GAMES), np.random.default_rng(0)
    for _ in range(MOVES):
        if observe:
            board.planes(games.own, games.other), board.action_mask(games.legal)
        games.step(board.random_actions(games.legal, rng.random(GAMES)))


def openspiel(observe: bool) -> None:
    othello, rng = pyspiel.load_game("othello"), random.Random(0)
    states = [othello.new_initial_state() for _ in range(GAMES)]
    for _ in range(MOVES):
        for game, state in enumerate(states):
            if observe:
                state.observation_tensor()
            state.apply_action(rng.choice(state.legal_actions()))
            if state.is_terminal():
                states[game] = othello.new_initial_state()


def steps() -> None:
    def rate(side: Callable[[bool], None], observe: bool, repeat: int) -> float:
        started = time.perf_counter()
        side(observe)
        return GAMES * MOVES / (time.perf_counter() - started)

    for title, observe in {"Moves alone": False, "With the network's inputs": True}.items():
        sides = {side.__name__: partial(rate, side, observe) for side in (ours, openspiel)}
        show(f"{title} (steps a second)", in_turn(sides, 5), ",.0f", rates=True)


def learning() -> None:
    with in_project():
        for key in (*(f"seed={seed}" for seed in range(5)), "dqn.lookahead=1"):
            seconds = timed("train.py", "-c", "configs/reversi.yaml", "--run-dir", key, key)
            found = harness.record(Path(key))["metrics"]
            print(
                f"{key}: wins {found['test/win_rate']:.1%} against random and "
                f"{found['test/win_rate_greedy']:.1%} against greedy, after {seconds:.0f} s"
            )


for part in parse_arguments(__doc__, steps, learning).parts:
    part()
