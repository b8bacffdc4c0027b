"""Fine-tuning T5 to turn one text into another. It needs transformers and sacrebleu.

Result: on the made-up dates, it rewrites all 60 of the test set correctly, for one seed. That is a
chrF of 100. The untouched model gets none right, with a chrF of 24.

It shows `measure_batch`, with a metric of generated text that selects the best epoch.

    python train.py -c recipes/seq2seq.yaml data.path=pairs.jsonl
"""

import datetime
import logging
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import sacrebleu
from pydantic import PositiveInt
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from engine import Config, InputError, Section, Select, SupervisedTask
from recipes._pairs import Pair, PairData, generate_plainly, load_pairs, predictions
from tasks._files.splits import seed_of

log = logging.getLogger(__name__)
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would not survive a fork.

PADDING = -100  # cross_entropy ignores this target.


class Data(PairData):
    prefix: str = ""
    """Goes before each input, as "summarize: " does for T5."""
    max_tokens: PositiveInt = 512
    """A longer input is cut."""


class Model(Section):
    name: str = "google/flan-t5-small"
    """An encoder-decoder on the Hugging Face hub, or a folder that holds one."""
    beams: PositiveInt = 1


class Seq2SeqConfig(Config):
    data: Data = Data()
    model: Model = Model()
    select: Select = Select(metric="val/chrf", mode="max")


def dates() -> Iterator[Pair]:
    """Make up dates as people write them, each with its ISO form."""
    draw = random.Random(0)
    forms = ["%B %d, %Y", "%d %b %Y", "%A, %d %B %Y", "%d.%m.%Y", "%b %d %Y"]
    for days in draw.sample(range(25_000), 600):
        date = datetime.date(1960, 1, 1) + datetime.timedelta(days)
        yield date.strftime(draw.choice(forms)), date.isoformat()


class Seq2Seq(SupervisedTask):
    config: Seq2SeqConfig
    splittable = True  # No sample's loss depends on the rest of its batch.

    @cached_property
    def tokenizer(self) -> Any:
        name, limit = self.config.model.name, self.config.data.max_tokens
        try:
            return AutoTokenizer.from_pretrained(name, model_max_length=limit)
        except (OSError, ValueError) as error:
            raise InputError(f"model.name: cannot load {name}. {error}") from None

    def load_data(self) -> dict[str, Any]:
        sets = load_pairs(self.config.data, dates(), seed_of(self.config))
        outputs = [output for _, output in sets["train"]]
        rows = self.tokenizer(text_target=outputs, verbose=False).input_ids
        self.info["longest_output"] = max(map(len, rows))
        spelt = self.tokenizer.batch_decode(rows, skip_special_tokens=True)
        pairs = zip(outputs, spelt, strict=True)
        if lost := [output for output, again in pairs if output.strip() != again.strip()]:
            log.warning(
                f"The tokenizer lacks characters of {len(lost):,} output(s), such as "
                f"{lost[0][:80]!r}, so the model cannot write them. See model.name."
            )
        return sets

    def encode(self, texts: Sequence[str]) -> dict[str, Tensor]:
        texts = [self.config.data.prefix + text for text in texts]
        return dict(self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt"))

    def collate(self, samples: list[Pair]) -> tuple[Any, Any]:
        texts, outputs = map(list, zip(*samples, strict=True))
        tokens = self.tokenizer(text_target=outputs, padding=True, return_tensors="pt")
        labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, PADDING)
        # The model shifts the labels to make its decoder's inputs.
        return self.encode(texts) | {"labels": labels}, {"labels": labels, "texts": outputs}

    def build_model(self) -> Any:
        keys = self.config.model
        model = AutoModelForSeq2SeqLM.from_pretrained(keys.name, dtype="float32")
        limit = self.config.data.max_new_tokens or 2 * self.info["longest_output"]
        # An export keeps these, so it generates as predict.py does.
        generate_plainly(model, max_new_tokens=limit, num_beams=keys.beams)
        return model

    def forward(self, model: nn.Module, inputs: dict[str, Tensor]) -> Any:
        return model(**inputs, use_cache=False).logits

    def loss(self, outputs: Tensor, targets: Any) -> Tensor:
        return nn.functional.cross_entropy(outputs.flatten(0, 1), targets["labels"].flatten())

    def loss_count(self, inputs: Any, targets: Any) -> Any:
        return (targets["labels"] != PADDING).sum()

    def generate(self, model: Any, inputs: dict[str, Tensor]) -> list[str]:
        tokens, mask = (inputs[name].to(model.device) for name in ("input_ids", "attention_mask"))
        written = model.generate(tokens, attention_mask=mask)
        return list(self.tokenizer.batch_decode(written, skip_special_tokens=True))

    def measure_batch(self, model: nn.Module, inputs: Any, targets: Any) -> dict[str, list[str]]:
        return {"written": self.generate(model, inputs), "wanted": targets["texts"]}

    def summarize(self, values: Mapping[str, list[str]]) -> dict[str, float]:
        written, wanted = values["written"], values["wanted"]
        pairs = zip(written, wanted, strict=True)
        exact = sum(one.strip() == other.strip() for one, other in pairs) / len(wanted)
        return {"chrf": sacrebleu.corpus_chrf(written, [wanted]).score, "exact": exact}

    def predict(self, model: nn.Module, inputs: Sequence[str]) -> Iterator[dict[str, str]]:
        size = self.config.loader.eval_batch_size or self.config.loader.batch_size
        return predictions(
            self.config.data, inputs, size, lambda texts: self.generate(model, self.encode(texts))
        )

    def export_notes(self) -> dict[str, Any]:
        return {"prefix": self.config.data.prefix, "max_length": self.config.data.max_tokens}
