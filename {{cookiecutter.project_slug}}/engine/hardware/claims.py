"""Choosing cards: those that torch can run on, with the fewest of our runs and the most room."""

import itertools
import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from engine.config.sections import Hardware
from engine.errors import InputError, RunError
from engine.hardware import locks
from engine.hardware.gpus import Card, Survey, survey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TorchBuild:
    cuda: str | None  # "13.0"; None for a build without CUDA
    architectures: Sequence[str]  # "sm_75", or "compute_120" for code that the driver compiles


def objection(card: Card, found: Survey, build: TorchBuild) -> str:
    """Why this torch cannot run on the card; nothing if it can."""
    if card.fault:
        return card.fault
    if not build.cuda:
        return "this torch was built without CUDA; install a CUDA build"
    if int(build.cuda.partition(".")[0]) > found.driver_cuda // 1000:
        driver = f"{found.driver_cuda // 1000}.{found.driver_cuda % 1000 // 10}"
        return (
            f"this torch needs CUDA {build.cuda} and the driver runs up to {driver}; "
            "update the driver, or install a torch built for that CUDA"
        )
    for kind, number in re.findall(r"(sm|compute)_([0-9]+)", " ".join(build.architectures)):
        built = divmod(int(number), 10)
        # Binary code runs within its major version only.
        if built <= card.capability and (kind == "compute" or built[0] == card.capability[0]):
            return ""
    major, minor = card.capability
    return (
        f"it is sm_{major}{minor} and this torch was built for {' '.join(build.architectures)}; "
        "install a build that includes it"
    )


def describe(card: Card, found: Survey, build: TorchBuild) -> str:
    why = objection(card, found, build)
    lines = [f"{card}: passed over, since {why}" if why else str(card), *map(str, card.holders)]
    return "\n    ".join(lines)


def usable(hardware: Hardware, found: Survey, build: TorchBuild) -> list[Card]:
    """The cards that the config allows and torch can run on, full or not."""
    cards = found.cards
    if number := hardware.device.partition(":")[2]:
        cards = cards[int(number) : int(number) + 1]
    return [card for card in cards if not objection(card, found, build)]


def claim(hardware: Hardware, build: TorchBuild) -> list[Card]:
    """Cards for this process until it ends. With none, `auto` takes the CPU."""
    deadline = time.monotonic() + hardware.wait_seconds
    for attempt in itertools.count():
        found = survey()
        listing = "".join(f"\n  {describe(card, found, build)}" for card in found.cards)
        cards = usable(hardware, found, build)
        roomy = [card for card in cards if card.free_mb >= hardware.min_free_mb]
        wanted = max(1, len(roomy)) if hardware.devices == "all" else hardware.devices
        if not cards and hardware.device == "auto":
            if found.cards:
                log.warning(f"No GPU here can be used:{listing}")
            else:
                log.info(f"No GPU: {found.absence}.")
            return []
        if len(cards) < wanted:
            raise InputError(
                f"hardware.device={hardware.device} with hardware.devices={hardware.devices} asks "
                f"for more GPUs than there are: {found.absence or f'{len(cards)} can be used'}."
                f"{listing}\nAsk for fewer, or set hardware.device=cpu."
            )
        if len(roomy) >= wanted:
            break
        full = f"Needed {wanted} GPU(s) with {hardware.min_free_mb:,} MiB free.{listing}"
        if time.monotonic() >= deadline:
            raise RunError(
                f"{full}\nSet hardware.wait_seconds to wait for one, lower hardware.min_free_mb, "
                "or set hardware.device=cpu."
            )
        if attempt == 0:
            log.info(f"{full}\nWaiting up to {hardware.wait_seconds:g} s.")
        time.sleep(min(2.0, hardware.wait_seconds / 10))
    for card in found.cards:
        if why := objection(card, found, build):
            log.info(f"Passing over {card}: {why}.")
    return _take_seats(sorted(roomy, key=lambda card: -card.free_mb), wanted)


def _take_seats(cards: list[Card], wanted: int) -> list[Card]:
    """Runs started together see the same free memory, so each also takes a seat on its card.

    Every card's first seat goes before any card's second.
    """
    taken: list[Card] = []
    seat = 0
    while len(taken) < wanted:
        for card in cards:
            lock = locks.cache_dir() / "gpus" / f"{card.uuid.replace('/', '-')}.{seat}"
            if len(taken) < wanted and card not in taken and locks.acquire(lock):
                taken.append(card)
                if seat:
                    log.info(f"Sharing {card} with another of your runs.")
        seat += 1
    return taken
