"""Keys from Lightning, Hydra, Hugging Face and home-made scripts lead to ours."""

import re

import pytest

from engine import Config, InputError, Section
from engine.config.annotations import dotted_keys
from engine.config.hints import ADVICE, hint_for
from engine.config.layers import Layer
from engine.config.load import parse, resolve
from engine.script.config import ScriptConfig
from harness import TEMPLATE


def load(text, *overrides, kind=Config):
    layers = [Layer(f"task: starter\n{text}", "c.yaml", is_file=True), *map(Layer, overrides)]
    parse(layers)
    return resolve(layers, kind)


def mistakes(text, *overrides, kind=Config):
    with pytest.raises(InputError) as caught:
        load(text, *overrides, kind=kind)
    return str(caught.value).splitlines()


@pytest.mark.parametrize("section", ["", "train.", "trainer.", "fit.trainer."])
@pytest.mark.parametrize(
    "name, ours",
    [
        *((name, "train.epochs") for name in ("max_epochs", "max-epochs", "maxEpochs", "EPOCHS")),
        ("learning_rate", "optim.lr"),
        ("save_top_path", "output_dir"),
        ("multiGPU", "hardware.devices"),
        ("gpus", "hardware.devices"),
        ("batchSize", "loader.batch_size"),
        ("gradient_accumulation_steps", "train.accumulate"),
        ("monitor", "select.metric"),
    ],
)
def test_a_foreign_key_leads_to_ours_at_any_depth_and_in_any_spelling(section, name, ours):
    key = section + name
    message = f"unknown key {key}. Did you mean {ours}?"
    assert mistakes("", f"{key}=1") == [f"command line: {message}"]
    nested = key.replace(".", ": {") + ": 1" + "}" * key.count(".")
    assert mistakes(nested)[-1] == f"c.yaml:2: {message}"
    assert mistakes(f"{key}: 1") == [f"c.yaml:2: {message}"]


def test_each_key_of_a_lightning_section_is_reported_at_its_own_line():
    text = """trainer:
      devices: 2
      barebones: true
      callbacks:
        - init_args: {patience: 3}
    """
    section, devices, callbacks, patience = mistakes(text)
    assert "unknown key trainer. " in section and "hooks" in callbacks
    assert devices == "c.yaml:3: unknown key trainer.devices. Did you mean hardware.devices?"
    assert patience.startswith("c.yaml:6: ") and patience.endswith("mean train.patience?")


@pytest.mark.parametrize(
    "override, hint",
    [
        ("hydra.run.dir=x", "Hydra's settings are not read"),
        ("model._target_=x", "Hydra's _target_"),
        ("optim._target_=x", "Hydra's _target_"),
        ("+optim.lr=1", "Did you mean optim.lr?"),
        ("scheduler.patience=1", "Did you mean schedule.patience?"),
        ("schedule.epoch=1", "Did you mean schedule.epochs?"),
        ("slurm.gpu=1", "Did you mean slurm.gpus?"),
    ],
)
def test_the_section_decides_what_a_name_means(override, hint):
    (message,) = mistakes("", override)
    assert hint in message


def test_a_misspelt_section_is_reported_once():
    assert mistakes("laoder: {batch_size: 3}") == [
        "c.yaml:2: unknown key laoder. Did you mean loader?"
    ]


def test_a_tasks_own_key_works_and_is_the_one_suggested():
    class Trainer(Section):
        max_epochs: int = 1
        learning_rate: float = 0.1

    class Own(Config):
        trainer: Trainer = Trainer()
        multiGPU: bool = False

    config = load("trainer: {max_epochs: 7}", "multiGPU=true", kind=Own)
    assert (config.trainer.max_epochs, config.multiGPU, config.train.epochs) == (7, True, 10)
    assert mistakes("learningRate: 1", kind=Own)[0].endswith("mean trainer.learning_rate?")


def test_a_scripts_key_is_sent_to_args():
    text = "script: {command: x, metrics: {val/loss: '(.*)'}}"
    assert mistakes(text, "max_epochs=3", kind=ScriptConfig)[0].endswith("write args.max_epochs.")


def test_every_listed_name_gets_its_advice():
    for advice, names in ADVICE.items():
        for name in names.split():
            assert advice in hint_for(f"fit.{name}", Config), name


def test_every_hint_names_keys_and_pages_that_exist():
    known = set(dotted_keys(Config))
    for advice in ADVICE:
        for name in re.findall(r"[\w/-]+\.\w+", advice) if " " in advice else [advice]:
            assert name in {*known, "best.pt", "last.pt"} or (TEMPLATE / name).is_file(), advice


def test_a_groups_rate_leads_to_its_factor():
    assert "lr_factor" in mistakes("optim: {groups: {head: {match: a, lr: 0.1}}}")[0]


def test_a_flag_leads_to_its_key(cli):
    done = cli.run("train.py", "-c", cli.config("starter"), "--max_epochs", 3, status=2)
    assert "Set keys as KEY=VALUE. Did you mean train.epochs?" in done.err
