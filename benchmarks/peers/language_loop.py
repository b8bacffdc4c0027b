"""The language_model recipe as a task that takes a plain loop's step after each of the engine's.

The two differ by less than a machine drifts between two commands, so they share a process.
"""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from recipes import language_model


def plain_steps(text: str) -> Iterator[None]:
    codes = {character: code for code, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([codes[character] for character in text[: len(text) * 9 // 10]])
    model = language_model.Gpt(len(codes), language_model.Model())
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dims], "weight_decay": decay}
        for dims, decay in [(2, 0.1), (1, 0.0)]
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99))
    for step in range(2000):
        for group in optimizer.param_groups:
            cosine = 0.55 + 0.45 * math.cos(math.pi * step / 2000)
            group["lr"] = 1e-3 * min((step + 1) / 100, cosine)
        starts = torch.randint(len(tokens) - 64, (12,))
        windows = torch.stack([tokens[n : n + 65] for n in starts])
        logits = model(windows[:, :-1])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield


class InTurn(language_model.LanguageModel):
    def load_data(self) -> dict[str, Any]:
        assert self.config.data.path
        self.plain, self.times = plain_steps(self.config.data.path.read_text()), list[float]()
        return {"train": super().load_data()["train"]}

    def after_step(self, model: torch.nn.Module) -> None:
        self.times.append(time.perf_counter())
        with torch.enable_grad():
            next(self.plain)
        self.times.append(time.perf_counter())

    def after_validation(self, model: torch.nn.Module, metrics: object) -> None:
        Path("times.json").write_text(json.dumps(self.times))
