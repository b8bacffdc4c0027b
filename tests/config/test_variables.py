"""Environment variables in paths, and Hydra's forms."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest
import yaml

from engine import Config, InputError, Section
from engine.config.layers import Layer, read_layers
from engine.config.load import parse, resolve, to_yaml


class Own(Section):
    text: str = ""
    paths: tuple[Path, ...] = ()
    free: dict[str, Any] = {}


class OwnConfig(Config):
    own: Own = Own()
    args: dict[str, Any] = {}
    script: Own = Own()


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in {"SCRATCH": "/scratch", "WHO": "ann", "ODD": "/a$WHO", "EMPTY": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("UNSET", raising=False)


def layers(text, *overrides):
    Path("c.yaml").write_text(f"task: starter\n{text}")
    return read_layers(Path("c.yaml"), overrides)[0]


def load(text, *overrides, kind=OwnConfig):
    return resolve(layers(text, *overrides), kind)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("$SCRATCH/runs", "/scratch/runs"),
        ('"${SCRATCH}/${WHO}_runs"', "/scratch/ann_runs"),
        ("'/home/$WHO'", "/home/ann"),
        ("$ODD", "/a$WHO"),
        ("/$$WHO/$5/us$", "/$WHO/$5/us$"),
    ],
)
def test_a_path_is_expanded_once_and_loads_back_as_it_was_saved(written, meant):
    config = load(f"output_dir: {written}\nown:\n  paths:\n  - {written}")
    assert config.output_dir == config.own.paths[0] == Path(meant)
    assert load("", f"output_dir={written}").output_dir == Path(meant)
    assert yaml.safe_load(saved := to_yaml(config))["output_dir"] == meant
    assert resolve([Layer(saved, "config.yaml", True)], OwnConfig) == config


def test_a_base_and_a_tasks_default_are_expanded_too():
    class Made(Config):
        cache: Path = Path("$SCRATCH/cache")

    Path("ann.yaml").write_text("seed: 7")
    config = load("base: $WHO.yaml", kind=Made)
    assert (config.seed, config.cache) == (7, Path("/scratch/cache"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("output_dir: $UNSET/runs", "variable UNSET is unset"),
        ("output_dir: ${EMPTY}/runs", "variable EMPTY is unset or empty"),
        ("base: $UNSET/a.yaml", "variable UNSET is unset"),
        ("output_dir: ${oc.env:HOME}/runs", "interpolation as in Hydra"),
        ("output_dir: runs/${seed}", "interpolation as in Hydra"),
        ("output_dir: ${SCRATCH:-/tmp}", "only a path expands"),
        ("output_dir: $(pwd)/runs", "only a path expands"),
        ("train: {init_from: ${SCRATCH}/a.pt}", "needs quotes"),
        ("seed: ${own.seed}", "YAML anchor"),
        ("optim: {name: '${name}'}", "YAML anchor"),
        ("optim: {betas: [0.9, '${beta}']}", "YAML anchor"),
        ("optim: ${optimizer}", "YAML anchor"),
        *((f"{key}: ???", "KEY=VALUE") for key in ("output_dir", "seed", "optim")),
        ("own:\n  text: ???", "KEY=VALUE"),
        ("own:\n  text: run_${seed}", "Quote it"),
        ("own:\n  free:\n    rate: ${optim.lr}", "YAML anchor"),
        ("defaults: [_self_, {model: big}]", "base: ["),
    ],
)
def test_what_cannot_be_expanded_is_refused_with_our_way(text, message):
    with pytest.raises(InputError) as caught:
        load(text)
    assert str(caught.value).startswith(f"c.yaml:{text.count(chr(10)) + 2}: ")
    assert message in str(caught.value)


def test_a_whole_hydra_config_is_pointed_to_base_and_a_tasks_own_defaults_stay():
    class Made(Config):
        defaults: tuple[str, ...] = ()

    with pytest.raises(InputError, match=r"c.yaml:1: .*base: \["):
        parse([Layer("defaults:\n- model: big\nlr: 1", "c.yaml", True)])
    assert load("defaults: [a]", kind=Made).defaults == ("a",)


def test_text_stays_text_in_quotes_and_for_another_program(caplog):
    text = "own: {text: '${name} costs $WHO'}\nargs:\n  a: ${optim.lr}\n  b: ???\n"
    config = load(text + "script:\n  text: run ${lr}\nseed: ???", "seed=3", "args.c=${a}")
    assert config.args == {"a": "${optim.lr}", "b": "???", "c": "${a}"}
    assert (config.own.text, config.script.text) == ("${name} costs $WHO", "run ${lr}")
    assert not caplog.text
    assert load("own: {text: '${optim.lr}'}").own.text == "${optim.lr}"
    assert "c.yaml:2: own.text stays the text" in caplog.text


def test_a_config_that_was_saved_with_plain_dollars_loads_as_it_is(caplog):
    text = "format_version: 1\noutput_dir: /p/$SCRATCH/$UNSET/$$\nown:\n  text: ${name}"
    config = load(text)
    assert (str(config.output_dir), config.own.text) == ("/p/$SCRATCH/$UNSET/$$", "${name}")
    assert "remove the line format_version" in caplog.text
    assert load(text, "output_dir=/home/$WHO").output_dir == Path("/home/ann")
    assert load("format_version: 1\noutput_dir: $SCRATCH").output_dir == Path("/scratch")


def test_stored_layers_keep_the_variables_of_their_paths_and_no_others(monkeypatch):
    monkeypatch.setenv("TOKEN", "se/cret")
    text = "output_dir: $SCRATCH\nscript:\n  text: run --key $TOKEN https://$TOKEN@a/b"
    stored = json.dumps(list(map(asdict, layers(text, "own.paths=[/home/$WHO]"))))
    monkeypatch.delenv("SCRATCH")
    monkeypatch.setenv("WHO", "bob")
    config = resolve([Layer(**each) for each in json.loads(stored)], OwnConfig)
    assert (config.output_dir, *config.own.paths) == (Path("/scratch"), Path("/home/ann"))
    assert "cret" not in stored

    older = {"text": "task: t\noutput_dir: $WHO", "place": "c.yaml", "is_file": True, "cwd": "/p"}
    assert resolve([Layer(**older, variables=None)], OwnConfig).output_dir == Path("/p/$WHO")


def test_a_sweep_over_paths_resumes_without_their_variables(cli, monkeypatch):
    cli.train("toy", "a")
    monkeypatch.setenv("SCRATCH", os.getcwd())
    space = "sweep: {trials: 1, space: {train.init_from: [$SCRATCH/a, '${SCRATCH}/a/best.pt']}}"
    Path("c.yaml").write_text(f"base: {cli.config('toy')}\noutput_dir: $SCRATCH/runs\n{space}")
    cli.run("sweep.py", "-c", "c.yaml")
    monkeypatch.delenv("SCRATCH")
    (sweep,) = (path.parent for path in Path("runs").rglob("sweep.json"))
    cli.run("sweep.py", "--resume", sweep, "sweep.trials=2")
    saved = yaml.safe_load((sweep / "trials/1/config.yaml").read_text())
    assert saved["train"]["init_from"] == str(Path.cwd() / "a/best.pt")
