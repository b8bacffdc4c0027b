"""LoRA with Hugging Face's Trainer, as its manual has it. job.json holds the settings and rows."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

job = json.loads(Path("job.json").read_text())
tokenizer: Any = AutoTokenizer.from_pretrained(job["model"])
collate = DataCollatorForSeq2Seq(tokenizer)


def encode(row: dict[str, str]) -> dict[str, list[int]]:
    chat = [{"role": "user", "content": row["input"]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    answer = [*tokenizer.encode(row["output"], add_special_tokens=False), tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


train: Any = [encode(row) for row in job["rows"] if row["split"] == "train"]
val: Any = [encode(row) for row in job["rows"] if row["split"] == "val"]


class Order:
    """Each pass takes the next of the orders that our run has."""

    def __len__(self) -> int:
        return len(train)

    def __iter__(self) -> Iterator[int]:
        yield from job["orders"].pop(0)


class InOrder(Trainer):
    def get_train_dataloader(self) -> Any:
        return DataLoader(train, job["batch_size"], sampler=Order(), collate_fn=collate)


torch.manual_seed(job["seed"])
base = AutoModelForCausalLM.from_pretrained(job["model"], dtype="float32", use_cache=False)
arguments = TrainingArguments(
    sys.argv[1],
    num_train_epochs=len(job["orders"]),
    per_device_train_batch_size=job["batch_size"],
    per_device_eval_batch_size=job["batch_size"],
    learning_rate=1e-3,
    lr_scheduler_type="constant",
    max_grad_norm=1,
    eval_strategy="epoch",
    save_strategy="epoch",
    report_to="none",
    disable_tqdm=True,
)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16))
trainer = InOrder(model, arguments, collate, train, val)
trainer.train()
losses = [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row]
print(json.dumps({"metrics": {"val/loss": min(losses)}}))
