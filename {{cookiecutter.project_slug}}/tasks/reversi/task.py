"""The Reversi task: what the engine's loop asks of it."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from engine import SupervisedTask
from tasks.reversi import board
from tasks.reversi.board import Actions, Boards
from tasks.reversi.config import ReversiConfig
from tasks.reversi.matches import greedy_player, play_match, random_player
from tasks.reversi.model import QNetwork
from tasks.reversi.notation import NAMES, read_moves
from tasks.reversi.self_play import SelfPlay

# What each opponent's metrics end in, the opponent, and the random moves that open a game.
OPPONENTS = [("", random_player, 0), ("_greedy", greedy_player, 4)]


class ReversiTask(SupervisedTask):
    config: ReversiConfig
    splittable = True  # No sample's loss depends on the rest of its batch.

    def load_data(self) -> dict[str, SelfPlay]:
        return {"train": SelfPlay(self.config, partial(self.values, training_precision=True))}

    def build_model(self) -> nn.Module:
        return QNetwork(self.config.model)

    def loss(self, outputs: Tensor, targets: tuple[Tensor, Tensor]) -> Tensor:
        actions, returns = targets
        return nn.functional.huber_loss(outputs.gather(1, actions[:, None])[:, 0].float(), returns)

    def values(
        self, model: nn.Module, own: Boards, other: Boards, training_precision: bool = False
    ) -> NDArray[np.float32]:
        """[games, 65], with -inf for illegal actions, so that no choice can fall on one."""
        planes = torch.from_numpy(board.planes(own, other))
        values = (
            self.infer(model, planes, training_precision=training_precision).float().nan_to_num()
        )
        return np.where(board.action_mask(board.legal_squares(own, other)), values.numpy(), -np.inf)

    def score(self, model: nn.Module, split: str) -> dict[str, float]:
        def player(own: Boards, other: Boards, draws: object) -> Actions:
            actions: Actions = self.values(model, own, other).argmax(1)
            return actions

        matches, metrics = self.config.matches, {}
        games = matches.val_games if split == "val" else matches.test_games
        for number, (suffix, opponent, opening) in enumerate(OPPONENTS):
            rng = np.random.default_rng([matches.seed, number, split == "test"])
            leads = play_match(player, opponent, games, rng, opening)
            metrics[f"{split}/win_rate{suffix}"] = float(np.mean(leads > 0))
            metrics[f"{split}/draw_rate{suffix}"] = float(np.mean(leads == 0))
        return metrics

    def predict(self, model: nn.Module, inputs: Sequence[str]) -> Iterator[dict[str, Any]]:
        """A row for each legal move, best first. A value is for the player who makes the move."""
        for text, position in [(text, read_moves(text)) for text in inputs]:
            row = {"position": text, "player": position.colour}
            if not position.legal():
                yield row | {"move": "game over", "value": None} | position.result()
            values = self.values(model, position.own, position.other)[0]
            for action in sorted(position.legal(), key=lambda action: -values[action]):
                yield row | {"move": NAMES[action], "value": round(float(values[action]), 6)}
