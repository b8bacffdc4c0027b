"""The rules, on arrays of bitboards. Bit 0 is a1, bit 7 is h1, and bit 63 is h8.

A position is `own`, the discs of the player to move, and `other`. So colours never come up.
"""

import numpy as np
from numpy.typing import NDArray

Boards = NDArray[np.uint64]
Actions = NDArray[np.integer]

PASS = 64
BLACK_START, WHITE_START = np.uint64(0x0000000810000000), np.uint64(0x0000001008000000)
DISC = np.append(np.uint64(1) << np.arange(64, dtype=np.uint64), np.uint64(0))  # for each action

# The four lines through a square, each walked both ways. A run that is not vertical cannot
# include the a or h column, which also keeps it from wrapping around the edge.
_STEP = np.array([[1], [7], [8], [9]], np.uint64)
_INNER = np.where(_STEP == 8, ~np.uint64(0), np.uint64(0x7E7E7E7E7E7E7E7E))
_TWO_STEPS = _STEP + _STEP


def _runs(start: Boards, other: Boards, shift: np.ufunc) -> Boards:
    """For each line, the unbroken runs of `other` that begin next to `start`. They are up to 6."""
    path = other & _INNER
    pairs = path & shift(path, _STEP)
    run: Boards = path & shift(start, _STEP)
    run |= path & shift(run, _STEP)
    run |= pairs & shift(run, _TWO_STEPS)
    run |= pairs & shift(run, _TWO_STEPS)
    return run


def legal_squares(own: Boards, other: Boards) -> Boards:
    ends = _runs(own, other, np.left_shift) << _STEP | _runs(own, other, np.right_shift) >> _STEP
    squares: Boards = np.bitwise_or.reduce(ends) & ~(own | other)
    return squares


def play(own: Boards, other: Boards, actions: Actions) -> tuple[Boards, Boards]:
    """The position after a legal action, as the next player sees it."""
    disc, flips = DISC[actions], np.zeros_like(own)
    for shift in (np.left_shift, np.right_shift):
        run = _runs(disc, other, shift)
        flips |= np.bitwise_or.reduce(run * (shift(run, _STEP) & own != 0))
    return other ^ flips, own | flips | disc


def bits(boards: Boards) -> NDArray[np.uint8]:
    """[..., 64] of 0 and 1."""
    rows = np.ascontiguousarray(boards, "<u8")[..., None].view(np.uint8)
    return np.unpackbits(rows, axis=-1, bitorder="little")


def count(boards: Boards) -> NDArray[np.int8]:
    return np.bitwise_count(boards).astype(np.int8)


def planes(own: Boards, other: Boards) -> NDArray[np.uint8]:
    """[games, 2, 8, 8], for the network."""
    return bits(np.stack([own, other], axis=1)).reshape(-1, 2, 8, 8)


def action_mask(legal: Boards) -> NDArray[np.bool_]:
    """[games, 65]. Passing is legal only where nothing else is."""
    return np.column_stack([bits(legal).view(bool), legal == 0])


def random_actions(legal: Boards, draws: NDArray[np.float64]) -> Actions:
    """Each legal action equally often, for `draws` that are uniform in [0, 1)."""
    skipped = (draws * np.bitwise_count(legal)).astype(np.uint8)
    actions = np.zeros(len(legal), np.uint8)
    for width in (32, 16, 8, 4, 2, 1):  # the highest square with just so many legal ones below it
        higher = actions + np.uint8(width)
        actions = np.where(np.bitwise_count(legal & _BELOW[higher]) <= skipped, higher, actions)
    return np.where(legal, actions, np.uint8(PASS))


_BELOW = DISC - np.uint64(1)

_GRID = np.arange(64).reshape(8, 8)
_TURNED = np.stack([np.rot90(g, turns).ravel() for g in (_GRID, _GRID.T) for turns in range(4)])
_MOVED = np.column_stack([_TURNED.argsort(), np.full(8, PASS)])


def turned(boards: Boards, symmetries: Actions) -> Boards:
    """Each board under one of the square's 8 symmetries."""
    squares = np.take_along_axis(bits(boards), _TURNED[symmetries], axis=1)
    return np.packbits(squares, axis=1, bitorder="little").view("<u8")[:, 0]


def turned_actions(actions: Actions, symmetries: Actions) -> Actions:
    moved: Actions = _MOVED[symmetries, actions]
    return moved
