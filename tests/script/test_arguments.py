"""What a program gets, as read back by argparse, Hydra, PyYAML and json."""

import argparse
import json
from pathlib import Path

import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from engine import InputError
from engine.config.layers import Layer
from engine.config.load import resolve, to_yaml
from engine.script.command import Command
from engine.script.config import ScriptConfig
from engine.script.rewriting import rewritten
from engine.script.task import ScriptTask

BASE = "task: script\nscript: {command: python main.py, metrics: {val/loss: 'loss (.*)'}}\n"


def config(*overrides, text=""):
    return resolve([Layer(BASE + text, "c.yaml", True), *map(Layer, overrides)], ScriptConfig)


def words(*overrides, text=""):
    return Command(config(*overrides, text=text), Path("/run")).words()[2:]


def test_argparse_reads_back_every_kind_of_value():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--NN.n_hid", type=int)
    parser.add_argument("--shift", type=float, nargs="+")
    parser.add_argument("-t")
    for name in ("name", "out", "unset"):
        parser.add_argument(f"--{name}")
    for name in ("amp", "quiet"):
        parser.add_argument(f"--{name}", action="store_true")
    text = "args: {batch-size: 8, NN: {n_hid: 64}, amp: true, quiet: false, unset: null}"
    given = ["args.NN.n_hid=32", "args.shift=[-1e-5,2]", "args.name='--a; $(b) \"c\"'"]
    assert vars(
        parser.parse_args(words(*given, "args.-t='007'", "args.out={trial_dir}", text=text))
    ) == {
        **{"batch_size": 8, "NN.n_hid": 32, "shift": [-1e-5, 2], "t": "007"},
        **{"name": '--a; $(b) "c"', "out": "/run/output", "unset": None},
        **{"amp": True, "quiet": False},
    }


def test_the_equals_style():
    text = "args: {lr: 0.1, sizes: [1, 2], amp: true, seed: {seed}}"
    expected = ["--lr=0.1", "--sizes=1,2", "--amp", "--seed=7"]
    assert words("script.style=equals", "seed=7", text=text) == expected


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)
SCALARS |= st.text("ab1e_.-'\"\\ ,=[]()$é", max_size=6) | st.sampled_from(
    ["true", "1e3", "null", "inf"]
)


@given(st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=5))
def test_hydra_reads_back_every_value(value):
    chosen = config("script.style=hydra").model_copy(update={"args": {"a": {"b": value}}})
    (override,) = OverridesParser.create().parse_overrides(Command(chosen, Path()).words()[2:])
    assert (override.key_or_group, repr(override.value())) == ("a.b", repr(value))


def test_a_hydra_group_and_a_key_inside_it_are_both_passed_and_saved():
    given = ["script.style=hydra", "args.model=vit", "args.model.depth=3", "args.+x.y=${seed}"]
    assert words(*given) == ["model=vit", "model.depth=3", "+x.y='${seed}'"]
    saved = Layer(to_yaml(config(*given)), "config.yaml", True)
    assert resolve([saved], ScriptConfig) == config(*given)


def test_a_config_that_a_release_has_saved_opens():
    assert words(text="format_version: 1\nargs: {lr: 1}") == ["--lr", "1"]


OWN_FILE = """\
lr: &lr 1e-3
shared: &shared {size: 1, rate: *lr}
val: {<<: *shared}
test: *shared
model.name: 日本
pair: !!python/tuple [1, 2]
mode: no
"""


def test_a_yaml_copy_changes_as_an_edit_would_and_keeps_all_else():
    Path("own.yaml").write_text(OWN_FILE, encoding="utf-8-sig")
    values = {"lr": 1e-5, "val.size": 2, "test.size": [3], "model.name": "1e3", "+new.key": None}
    text = rewritten(Path("own.yaml"), values)
    assert yaml.full_load(text) == {
        "lr": 1e-5,
        "shared": {"size": 1, "rate": 1e-5},
        "val": {"size": 2, "rate": 1e-5},
        "test": {"size": [3], "rate": 1e-5},
        **{"model.name": "1e3", "pair": (1, 2), "mode": False, "new": {"key": None}},
    }
    assert "'1e3'" in text and "mode: no" in text


def test_a_json_copy():
    Path("own.json").write_text('{"a": {"b": 1, "c": 2}}', encoding="utf-16")
    text = rewritten(Path("own.json"), {"a.b": [True], "+d.e": "x"})
    assert json.loads(text) == {"a": {"b": [True], "c": 2}, "d": {"e": "x"}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["script.command=python main.py | tee log"], "no shell runs"),
        (["script.command=A=1 python main.py"], "no shell runs"),
        (["script.command=python main.py 'a"], "cannot be split"),
        (["script.command=python mian.py"], "there is no mian.py"),
        (["script.command=main.py"], "Did you mean python main.py?"),
        (["script.metrics.val/loss=loss"], "needs one group"),
        (["script.metrics.val/loss=loss ("], "no regular expression"),
        (["script.metrics.val/loss={json_key: a, tensorboard: b}"], "only one"),
        (["select.metric=val/accuracy"], "not in script.metrics"),
        (["optim.lr=0.5"], "Did you mean args.optim.lr?"),
        (["script.style=file"], "must name the program's YAML or JSON file"),
        (["script={style: file, command: python main.py a.yaml b.json}"], "set script.file"),
        (["script={style: file, command: python main.py own.yaml}", "args.lrr=1"], "mean lr?"),
        (["script={style: file, command: python main.py own.yaml}", "args.lr.a=1"], "mapping"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(overrides, message):
    Path("main.py").touch()
    Path("own.yaml").write_text("lr: 1")
    with pytest.raises(InputError) as caught:
        ScriptTask(config(*overrides)).prepare()
    assert message in str(caught.value)
