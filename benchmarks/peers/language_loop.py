"""A plain PyTorch loop over the language_model recipe's network. Prints the seconds of a step."""

import math
import sys
import time
from pathlib import Path

import torch

from recipes.language_model import Gpt, Model

text, steps = Path(sys.argv[1]).read_text(), int(sys.argv[2])
codes = {character: code for code, character in enumerate(sorted(set(text)))}
tokens = torch.tensor([codes[character] for character in text[: len(text) * 9 // 10]])
model = Gpt(len(codes), Model())
groups = [
    {"params": [p for p in model.parameters() if p.dim() == dims], "weight_decay": decay}
    for dims, decay in [(2, 0.1), (1, 0.0)]
]
optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.99))
for step in range(2 * steps):
    if step == steps:  # the first half warms up
        started = time.perf_counter()
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * min((step + 1) / 100, 0.55 + 0.45 * math.cos(math.pi * step / 2000))
    windows = torch.stack([tokens[n : n + 65] for n in torch.randint(len(tokens) - 64, (12,))])
    logits = model(windows[:, :-1])
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print((time.perf_counter() - started) / steps)
