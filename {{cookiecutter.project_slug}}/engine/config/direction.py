"""Which way a metric is better, where its name leaves no doubt."""

import re

_MODES = {
    "min": {"loss", "error", "mse", "rmse", "mae", "smape", "perplexity"},
    "max": {"accuracy", "acc", "auc", "rocauc", "f1", "r2", "precision", "recall", "win"},
}
# Before such a word, these may reverse it: neg_log_loss, drop_in_accuracy, steps_to_win.
_REVERSING = re.compile(
    r"neg.*|minus|inv|inver.*|reciprocal|complement|non|not|no|in|of|to|until|vs|over"
    r"|delta|diff.*|change|drop|gap|gain|lost|miss.*|reduc.*|improv.*|[di][en]creas.*|std|var"
    r"|opponent|enemy|profit"
)
# After it, only these are known to keep its direction: f1_macro does, and accuracy_drop does not.
_KEEPING = re.compile(
    r"rate|score|mean|avg|average|median|total|macro|micro|weighted|balanced|roc|pr|ovr|ovo|ema"
    r"|pct|percent|top\d*|k|\d+|val|cls|reg|ce|kl|recon|greedy|random|at|class"
)


def natural_mode(metric: str) -> str | None:
    """Return "min" or "max", or None if the user has to say."""
    words = re.findall(r"[a-z0-9]+", metric.lower())
    found = [(n, mode) for n, word in enumerate(words) for mode in _MODES if word in _MODES[mode]]
    if len({mode for _, mode in found}) != 1:
        return None
    last, mode = found[-1]
    if any(map(_REVERSING.fullmatch, words[:last])) or re.search(r"/1?-", metric):
        return None
    return mode if all(map(_KEEPING.fullmatch, words[last + 1 :])) else None
