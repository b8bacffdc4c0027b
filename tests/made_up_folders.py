"""Run and sweep folders with known results, written without training, for tables and reports."""

import contextlib
import datetime
import json
import random
from importlib import metadata
from pathlib import Path

from engine.config import syntax
from engine.config.sections import Config
from engine.storage import locks

DEFAULTS = json.dumps(Config(task="starter").model_dump(mode="json"))
VERSIONS = {each.name: each.version for each in metadata.distributions()}


def config_text(keys):
    config = json.loads(DEFAULTS)
    for dotted, value in keys.items():
        *sections, name = dotted.split(".")
        place = config
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return syntax.dump(config)


def write_run(path, keys=None, metrics=None, curve=(), hours_ago=1, **record):
    """`curve` is the validation loss by epoch."""
    (path := Path(path)).mkdir(parents=True)
    (path / ".run.lock").touch()
    (path / "config.yaml").write_text(config_text(keys or {}))
    started = datetime.datetime.now().astimezone() - datetime.timedelta(hours=hours_ago)
    about = {"format_version": 1, "status": "completed", "metrics": metrics or {}, "seconds": 2.0}
    about |= {"id": str(path)}
    about |= {"started": started.isoformat(), "peak_memory_mb": 500.0, "versions": VERSIONS}
    (path / "run.json").write_text(json.dumps(about | record, indent=2))
    rows = [
        {"step": 10 * epoch, "epoch": epoch, "val/loss": loss, "train/loss": 0.9 * loss}
        for epoch, loss in enumerate(curve, 1)
    ]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_sweep(path, space, trials, sampler="random", seeds=1, epochs=3):
    """Each trial is a point and its final loss. Consecutive ones are a point's seeds."""
    for number, (point, loss) in enumerate(trials):
        curve = [loss * (1 + 1 / n - 1 / epochs) for n in range(1, epochs + 1)]
        metrics = {"val/loss": loss, "test/loss": loss + 7}
        keys = point | {"seed": number % seeds}
        folder = write_run(Path(path, "trials", str(number)), keys, metrics, curve)
        trial = {"point": {key: str(value) for key, value in point.items()}, "failures": 0}
        trial |= {"format_version": 1, "seed": number % seeds}
        (folder / "trial.json").write_text(json.dumps(trial))
    record = {"format_version": 2, "select": {"metric": "val/loss", "mode": "min"}, "seeds": seeds}
    record |= {"group_key": None, "groups": [""], "skipped": {}, "tracking": {}, "ended": True}
    record["first_config"] = config_text(trials[0][0] | {"sweep.sampler": sampler})
    record["space"] = [{"text": f"{key}={text}"} for key, text in space.items()]
    Path(path, "sweep.json").write_text(json.dumps(record))
    return Path(path)


def edit(path, **fields):
    """Change fields of a JSON record."""
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


@contextlib.contextmanager
def live(sweep, running=()):
    """Make a sweep and some of its trials look as they do while they run."""
    edit(sweep / "sweep.json", ended=False)
    held = [sweep / ".sweep.lock"]
    for number in running:
        edit(sweep / f"trials/{number}/run.json", status="running", metrics={})
        held.append(sweep / f"trials/{number}/.run.lock")
    assert all(map(locks.acquire, held))
    try:
        yield
    finally:
        for path in held:
            locks.release(path)


def write_wide_sweep(path, count, epochs=3):
    """A random search of 14 keys, in which only model.k9 decides the score: it is best at 0.4."""
    rng, trials = random.Random(0), []
    space = {f"model.k{n}": "interval(0, 1)" for n in range(12)}
    space |= {"optim.lr": "tag(log, interval(1e-5, 1))", "model.act": "relu,gelu,tanh"}
    for _ in range(count):
        point = {f"model.k{n}": rng.random() for n in range(12)}
        point["optim.lr"], point["model.act"] = 1e-5 ** rng.random(), rng.choice(["relu", "gelu"])
        trials.append((point, 1 + (point["model.k9"] - 0.4) ** 2 + rng.gauss(0, 0.005)))
    return write_sweep(path, space, trials, epochs=epochs), trials
