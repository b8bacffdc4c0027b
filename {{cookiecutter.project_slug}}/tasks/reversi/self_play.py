"""DQN: play a move in every game, then sample the memory and work out the targets."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from engine import BatchSource
from tasks.reversi import board
from tasks.reversi.board import Boards
from tasks.reversi.config import ReversiConfig
from tasks.reversi.games import Games
from tasks.reversi.replay import Replay, Transitions

# A network and positions -> [games, 65], with -inf for illegal actions.
Values = Callable[[nn.Module, Boards, Boards], NDArray[np.float32]]


class SelfPlay(BatchSource):
    def __init__(self, config: ReversiConfig, values: Values) -> None:
        self.play, self.dqn, self.values = config.play, config.dqn, values
        self.batch_size = config.loader.batch_size
        self.games = Games(config.play.games)
        self.replay = Replay(config.play.memory, config.play.games)

    def __len__(self) -> int:
        return self.play.batches_per_epoch

    def example(self) -> Tensor:
        return torch.zeros(2, 2, 8, 8, dtype=torch.uint8)

    def start(self, model: nn.Module) -> None:
        self.model, self.target = model, copy.deepcopy(model)

    def next_batch(self, number: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if number == 0:
            for _ in range(self.play.warmup_moves):
                self.move(epsilon=1.0)
        for _ in range(self.play.moves_per_batch):
            self.move(self.epsilon(number))
        if number % self.dqn.target_every_batches == 0:
            self.target.load_state_dict(self.model.state_dict())

        sample = self.replay.sample(self.batch_size, self.dqn.lookahead)
        own, other, actions = sample.own, sample.other, sample.actions
        if self.dqn.symmetries:
            chosen = np.random.randint(8, size=len(own))
            own, other = board.turned(own, chosen), board.turned(other, chosen)
            actions = board.turned_actions(actions, chosen)
        targets = torch.tensor(actions, dtype=torch.int64), torch.from_numpy(self.targets(sample))
        return torch.from_numpy(board.planes(own, other)), targets

    def epsilon(self, number: int) -> float:
        start, end = self.play.epsilon_start, self.play.epsilon_end
        return start + (end - start) * min(1.0, number / self.play.epsilon_batches)

    def move(self, epsilon: float) -> None:
        games = self.games
        own, other = games.own, games.other
        actions = board.random_actions(games.legal, np.random.random(len(own)))
        greedy = np.random.random(len(own)) >= epsilon
        if greedy.any():
            actions = np.where(greedy, self.values(self.model, own, other).argmax(1), actions)
        ended, lead = games.step(actions)
        self.replay.add(own=own, other=other, action=actions, ended=ended, lead=lead)

    def targets(self, sample: Transitions) -> NDArray[np.float32]:
        """Players alternate, passes included, so each move flips the sign of what follows it."""
        later = self.values(self.target, sample.next_own, sample.next_other)
        chooser = later
        if self.dqn.double:
            chooser = self.values(self.model, sample.next_own, sample.next_other)
        estimate = later[np.arange(len(later)), chooser.argmax(1)]
        last_move = np.where(sample.ended, np.sign(sample.lead), -self.dqn.gamma * estimate)
        return np.asarray((-self.dqn.gamma) ** (sample.moves - 1) * last_move, np.float32)

    def state_dict(self) -> dict[str, Any]:
        boards = np.stack([self.games.own, self.games.other]).view(np.int64)
        return {
            "games": torch.from_numpy(boards),
            "replay": self.replay.state_dict(),
            "target": self.target.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        games = self.games
        games.own, games.other = state["games"].numpy().view(np.uint64)
        games.legal = board.legal_squares(games.own, games.other)
        self.replay.load_state_dict(state["replay"])
        self.target.load_state_dict(state["target"])
