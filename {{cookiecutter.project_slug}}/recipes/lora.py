"""Instruction tuning of a language model with LoRA. It needs transformers and peft.

Result: on the made-up bookings, it gets all 20 test answers right, with a loss of 0.008, for one
seed. The untouched model gets none right, with a loss of 5.8.

It shows a loss on the answer only, checkpoints without the frozen weights, and generating.

    python train.py -c recipes/lora.yaml data.path=pairs.jsonl
"""

import os
import random
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import torch
from peft import LoraConfig, get_peft_model
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from engine import Config, InputError, Section, SupervisedTask
from recipes._pairs import Pair, PairData, generate_plainly, load_pairs, predictions
from tasks._files.splits import seed_of

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would not survive a fork.

PADDING = -100  # cross_entropy ignores this target.
Tokens = list[int]


class Model(Section):
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A causal language model on the Hugging Face hub, or a folder that holds one."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """That of the frozen weights. The adapter is always in float32."""
    rank: PositiveInt = 8
    alpha: PositiveInt = 16
    dropout: float = Field(default=0, ge=0, lt=1)
    modules: Literal["all-linear"] | tuple[str, ...] | None = None
    """The layers to adapt, such as [q_proj, v_proj]; null is peft's choice for the model."""


class LoraRecipeConfig(Config):
    data: PairData = PairData()
    model: Model = Model()


def bookings() -> Iterator[Pair]:
    """Make up requests, and the line that a booking system wants for each."""
    choice = random.Random(0).choice
    people = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8}
    forms = ["A table for {0} on {1}, for {2}.", "We are {0}. Is {2} on {1} possible?"]
    forms += ["Book {2} next {1} for {0} people.", "On {1}, {0} of us would like {2}."]
    for _ in range(200):
        count, meal = choice(list(people)), choice(["breakfast", "lunch", "tea", "dinner"])
        day = choice(["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"])
        yield choice(forms).format(count, day, meal), f"{day}: {meal} x{people[count]}"


class Lora(SupervisedTask):
    config: LoraRecipeConfig
    splittable = True  # No sample's loss depends on the rest of its batch.

    @cached_property
    def tokenizer(self) -> Any:
        try:
            return AutoTokenizer.from_pretrained(self.config.model.name)
        except (OSError, ValueError) as error:
            raise InputError(f"model.name: cannot load {self.config.model.name}. {error}") from None

    def prompt(self, text: str) -> Tokens:
        """Return the tokens before an answer, in the model's chat format if it has one."""
        if not self.tokenizer.chat_template:
            return list(self.tokenizer.encode(f"{text}\n"))
        chat = [{"role": "user", "content": text}]
        return list(self.tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids)

    @cached_property
    def context(self) -> int:
        """The most tokens that the model takes."""
        sizes = AutoConfig.from_pretrained(self.tokenizer.name_or_path).get_text_config()
        return getattr(sizes, "max_position_embeddings", None) or sys.maxsize

    def load_data(self) -> dict[str, Any]:
        def encode(text: str, output: str) -> tuple[Tokens, Tokens]:
            prompt = self.prompt(text)
            answer = self.tokenizer.encode(output, add_special_tokens=False)
            if len(prompt + answer) > self.context:
                raise InputError(
                    f"{self.config.data.path}: the row with {text[:60]!r} is longer than the "
                    f"model's context of {self.context} tokens. Shorten it, or see model.name."
                )
            return prompt, [*answer, self.tokenizer.eos_token_id]  # So it learns to stop.

        pairs = load_pairs(self.config.data, bookings(), seed_of(self.config))
        sets = {name: [encode(*pair) for pair in part] for name, part in pairs.items()}
        self.info["longest_output"] = max(len(answer) for _, answer in sets["train"])
        return sets

    def padded(self, rows: list[Tokens]) -> dict[str, Tensor]:
        """Pad on the left, so that all answers are at the end."""
        mask = left_padded([[1] * len(row) for row in rows], 0)
        return {"input_ids": left_padded(rows, self.tokenizer.eos_token_id), "attention_mask": mask}

    def collate(self, samples: list[tuple[Tokens, Tokens]]) -> tuple[Any, Tensor]:
        tokens = self.padded([prompt + answer[:-1] for prompt, answer in samples])
        answers = left_padded([answer for _, answer in samples], PADDING)
        return (tokens, answers), answers

    def build_model(self) -> nn.Module:
        keys = self.config.model
        base = AutoModelForCausalLM.from_pretrained(keys.name, dtype=keys.dtype)
        generate_plainly(base)
        adapter = LoraConfig(
            task_type="CAUSAL_LM",
            r=keys.rank,
            lora_alpha=keys.alpha,
            lora_dropout=keys.dropout,
            target_modules=list(keys.modules) if isinstance(keys.modules, tuple) else keys.modules,
        )
        model: nn.Module = get_peft_model(base, adapter)
        return model

    def forward(self, model: nn.Module, inputs: tuple[dict[str, Tensor], Tensor]) -> Any:
        """Return the logits of the answers. Those of the prompts would take most of the memory."""
        tokens, width = inputs[0], inputs[1].shape[1]
        positions = (tokens["attention_mask"].cumsum(1) - 1).clamp(min=0)
        outputs = model(**tokens, position_ids=positions, logits_to_keep=width, use_cache=False)
        return outputs.logits[:, -width:].float()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())

    def loss_count(self, inputs: Any, targets: Tensor) -> Tensor:
        return (targets != PADDING).sum()

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        # Greedy generation writes the answer if each of its tokens is the likeliest.
        return {"exact": ((outputs.argmax(2) == targets) | (targets == PADDING)).all(1)}

    def generate(self, model: Any, texts: list[str]) -> list[str]:
        tokens = self.padded([self.prompt(text) for text in texts])
        limit = self.config.data.max_new_tokens or 2 * self.info["longest_output"]
        room = self.context + 1 - tokens["input_ids"].shape[1]
        if room < limit and texts[1:]:  # A long prompt must not cut the others' answers short.
            return [self.generate(model, [text])[0] for text in texts]
        if room < 1:
            raise InputError(
                f"{texts[0][:60]!r} is longer than the {self.context} tokens that fit."
            )
        written = model.generate(
            **{name: each.to(model.device) for name, each in tokens.items()},
            max_new_tokens=min(limit, room),
            pad_token_id=self.tokenizer.eos_token_id,
        )
        answers = written[:, tokens["input_ids"].shape[1] :]
        return list(self.tokenizer.batch_decode(answers, skip_special_tokens=True))

    def predict(self, model: nn.Module, inputs: Sequence[str]) -> Iterator[dict[str, str]]:
        size = self.config.loader.eval_batch_size or self.config.loader.batch_size
        return predictions(self.config.data, inputs, size, partial(self.generate, model))

    def export_notes(self) -> dict[str, Any]:
        chat = "a user's message in the tokenizer's chat template"
        return {"prompt": chat if self.tokenizer.chat_template else "the text and a line break"}


def left_padded(rows: list[Tokens], value: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[value] * (width - len(row)) + row for row in rows])
