"""A character-level GPT on one text file, with nanoGPT's settings for a CPU.

Result: a loss of 1.90 to 1.91 over the whole validation text of Karpathy's tinyshakespeare, for
three seeds, in three minutes on two cores. nanoGPT's README has 1.88, from 20 random batches.

It shows epochs of a fixed number of steps, a mean over tokens, and text in TensorBoard.

    python train.py -c recipes/language_model.yaml data.path=input.txt
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from engine import Config, InputError, Section, SupervisedTask

log = logging.getLogger(__name__)
PADDING = -100  # cross_entropy ignores this target


class Data(Section):
    path: Path | None = None
    """A UTF-8 text, whose last tenth is for validation; null takes Python's own help pages."""


class Model(Section):
    layers: PositiveInt = 4
    heads: PositiveInt = 4
    width: PositiveInt = 128
    context: PositiveInt = 64


class LanguageConfig(Config):
    data: Data = Data()
    model: Model = Model()


class Block(nn.Module):
    def __init__(self, size: Model) -> None:
        super().__init__()
        width, self.heads = size.width, size.heads
        self.qkv = nn.Sequential(nn.LayerNorm(width, bias=False), linear(width, 3 * width))
        self.up = nn.Sequential(nn.LayerNorm(width, bias=False), linear(width, 4 * width))
        std = 0.02 / (2 * size.layers) ** 0.5  # smaller for what is added to the residual stream
        self.mix, self.down = linear(width, width, std), linear(4 * width, width, std)

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(x)))


def linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class Gpt(nn.Module):
    def __init__(self, vocabulary: int, size: Model) -> None:
        super().__init__()
        self.head = linear(size.width, vocabulary)  # its weight is the token embedding too
        self.positions = nn.Parameter(torch.randn(size.context, size.width) * 0.02)
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width, bias=False)

    def forward(self, tokens: Tensor) -> Any:
        x = functional.embedding(tokens, self.head.weight) + self.positions[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))


def help_pages() -> str:
    """Several pages share paragraphs, which would be on both sides of the split."""
    log.info("data.path is not set, so the text is Python's help pages.")
    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


class LanguageModel(SupervisedTask):
    config: LanguageConfig
    splittable = True  # No sample's loss depends on the rest of its batch.

    def load_data(self) -> dict[str, Any]:
        path, context = self.config.data.path, self.config.model.context
        try:
            text = path.read_text(encoding="utf-8-sig") if path else help_pages()
        except (OSError, UnicodeError) as error:
            raise InputError(f"data.path: cannot read {path} as UTF-8 text: {error}") from None
        if len(text) < 20 * context:
            raise InputError(f"data.path: {path} needs at least {20 * context} characters.")
        self.info["characters"] = "".join(sorted(set(text)))
        train, val = self.encode(text).tensor_split([len(text) * 9 // 10])
        # Training windows start at every character. They are views, and take no memory.
        windows = train.unfold(0, context + 1, 1)
        # Validation predicts each character once, so its last window is padded.
        gap = (0, -len(val[1:]) % context)
        inputs, targets = functional.pad(val[:-1], gap), functional.pad(val[1:], gap, value=PADDING)
        return {
            "train": TensorDataset(windows[:, :-1], windows[:, 1:]),
            "val": TensorDataset(inputs.view(-1, context), targets.view(-1, context)),
        }

    def encode(self, text: str) -> Tensor:
        codes = {character: code for code, character in enumerate(self.info["characters"])}
        if not text or set(text) - codes.keys():
            raise InputError(f"{text!r} is empty, or has characters that the training text lacks.")
        return torch.tensor([codes[character] for character in text])

    def build_model(self) -> nn.Module:
        return Gpt(len(self.info["characters"]), self.config.model)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())

    def loss_count(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return (targets != PADDING).sum()

    def after_validation(self, model: nn.Module, metrics: Mapping[str, float]) -> None:
        self.run.log_text("sample", self.continued(model, self.info["characters"][0]))

    def predict(self, model: nn.Module, inputs: Sequence[str]) -> Iterator[dict[str, str]]:
        return ({"input": prompt, "text": self.continued(model, prompt)} for prompt in inputs)

    def continued(self, model: nn.Module, text: str, characters: int = 200) -> str:
        for _ in range(characters):
            logits = self.infer(model, self.encode(text[-self.config.model.context :])[None])
            text += self.info["characters"][torch.multinomial(logits[0, -1].softmax(0), 1)]
        return text

    def export_notes(self) -> dict[str, Any]:
        return {"characters": self.info["characters"]}  # A token is a place in these.
