"""The Reversi task's keys."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from engine import Config, Section, Select

Chance = Annotated[float, Field(ge=0, le=1)]
METRICS = ("win_rate", "draw_rate", "win_rate_greedy", "draw_rate_greedy")


class Model(Section):
    channels: PositiveInt = 32
    """Of each 3x3 convolution."""
    layers: PositiveInt = 3
    """Convolutions, each with BatchNorm."""
    hidden: NonNegativeInt = 256
    """Units of the dense layer; 0 takes each square's value from its own channels instead."""


class Play(Section):
    """Self-play, which fills the replay memory."""

    games: PositiveInt = 256
    """Stepped together."""
    batches_per_epoch: PositiveInt = 200
    """An epoch is so many training batches."""
    moves_per_batch: PositiveInt = 1
    """Moves in each game before each training batch."""
    warmup_moves: PositiveInt = 128
    """Random moves in each game before the first batch."""
    memory: PositiveInt = 200_000
    """Transitions in the replay memory, at 19 bytes each."""
    epsilon_start: Chance = 1.0
    """The chance of a random move, at first."""
    epsilon_end: Chance = 0.1
    """And in the end."""
    epsilon_batches: PositiveInt = 1000
    """It falls in a straight line over so many batches."""


class Dqn(Section):
    """What the network is trained towards."""

    gamma: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The discount for each move."""
    lookahead: PositiveInt = 1
    """Moves of the real game before the target network's estimate: n-step returns."""
    target_every_batches: PositiveInt = 100
    """How often the target network becomes a copy of the trained one."""
    double: bool = False
    """The trained network picks the next move, and the target network values it."""
    symmetries: bool = True
    """Turn and mirror each sampled board at random."""


class Matches(Section):
    """Games against each opponent, half with each colour."""

    val_games: Annotated[int, Field(ge=2)] = 500
    """In each validation."""
    test_games: Annotated[int, Field(ge=2)] = 1000
    """In the test."""
    seed: NonNegativeInt = 0
    """Apart from the run's seed. Validation and test derive different ones from it."""


class ReversiConfig(Config):
    model: Model = Model()
    play: Play = Play()
    dqn: Dqn = Dqn()
    matches: Matches = Matches()
    select: Select = Select(metric="val/win_rate")

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        play, ahead, hardware = self.play, self.dqn.lookahead, self.hardware
        if min(play.memory // play.games, play.warmup_moves) <= ahead:
            raise ValueError(
                f"dqn.lookahead is {ahead}, so play.warmup_moves must be at least {ahead + 1}, "
                f"and play.memory at least {(ahead + 1) * play.games} for {play.games} games"
            )
        if self.select.metric.removeprefix("val/") not in METRICS:
            raise ValueError(f"select.metric must be one of val/{', val/'.join(METRICS)}")
        if hardware.strategy == "ddp" or (hardware.strategy == "auto" and hardware.devices != 1):
            raise ValueError(
                "self-play runs in one process, so it cannot train with ddp. "
                "For several GPUs, set hardware.strategy=dp"
            )
        return self
