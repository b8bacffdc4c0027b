import datetime
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AliasChoices, Field, ValidationError, field_validator, model_validator

from engine import Config, InputError, Section, Select
from engine.config.annotations import json_schema
from engine.config.layers import Layer, read_layers
from engine.config.load import parse, resolve, to_yaml
from engine.config.sections import Train
from harness import TEMPLATE
from tasks.image.config import ImageConfig


class Own(Section):
    text: str = ""
    number: float = 0.0
    count: int = 0
    flag: bool = False
    path: Path | None = None
    widths: tuple[int, ...] = ()
    labels: list[str] = []
    table: dict[str, str] = {}
    weights: dict[int, float] = {}
    day: datetime.date | None = None


class OwnConfig(Config):
    own: Own = Own()
    other: Own = Own()


def load(content, *overrides, kind=OwnConfig):
    Path("c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return resolve(read_layers(Path("c.yaml"), overrides)[0], kind)


def mistakes(content, *overrides, kind=OwnConfig):
    with pytest.raises(InputError) as caught:
        load(content, *overrides, kind=kind)
    return str(caught.value)


CLEAN = "task: starter\n# 学習率\nseed: 0\noptim:\n  lr: 0.001  # 小さめ\nown:\n  text: 猫\n"


@pytest.mark.parametrize(
    "saved",
    [
        *(
            CLEAN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", "1E-3"),
        CLEAN.replace("0.001", "!!float 1e-3"),
        CLEAN.replace(": 0", ":\t0"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace("own:", "\u3000\n\t# note\n\u3000# メモ\nown:"),
        f"---\n{CLEAN}...\n",
        f"{CLEAN}---\n",
        CLEAN + "train:\n  # epochs: 3\n",
    ],
)
def test_files_as_people_save_them_read_like_a_clean_one(saved):
    config = load(saved)
    assert (config.seed, config.optim.lr, config.own.text) == (0, 0.001, "猫")
    assert config == load(CLEAN)


@pytest.mark.parametrize(
    "written",
    [
        "|\n    Answer this: {question}\n\n    ### Response:\n",
        "|-\n    ### Instruction:\n    Add.\n      # deeper\n  # a comment\n",
        ">\n    one\n    #two\n",
        '"one\n    #two"\n',
    ],
)
def test_a_text_of_several_lines_keeps_those_that_begin_like_a_comment(written):
    saved = f"task: starter\nown:\n  text: {written}"
    assert load(saved).own.text == yaml.safe_load(saved)["own"]["text"]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.encode("shift_jis"), "c.yaml:2: this is not UTF-8"),
        (CLEAN.replace("  lr", "\tlr"), "c.yaml:5: a tab"),
        (CLEAN.replace("  lr", "\u3000lr"), "c.yaml:5: a full-width space"),
        (CLEAN.replace("lr: ", "lr:\u3000"), "c.yaml:5: a full-width space"),
        (CLEAN.replace("猫", "猫\u3000# メモ"), "c.yaml:7: a full-width space"),
        (CLEAN.replace("seed: ", "seed\uff1a"), "c.yaml:3: a full-width colon"),
        (CLEAN.replace("lr: ", "lr\uff1a"), "c.yaml:5: a full-width colon"),
        (CLEAN.replace("  lr", "\u00a0\u00a0lr"), "c.yaml:5: a no-break space"),
        (CLEAN + "sweep:\n  space:\n    optim.lr:\u00a0[1]", "c.yaml:10: a no-break space"),
        (f"```yaml\n{CLEAN}```", "c.yaml:1: ``` is Markdown"),
        (CLEAN.replace("0.001", "０.００１"), "full-width characters"),
        (CLEAN.replace("猫", "\x00"), "c.yaml:7:"),
        (CLEAN.replace("猫", "[1, 2"), "YAML syntax"),
        (CLEAN.replace("猫", "!!python/name:os.system ''"), "c.yaml:7: the tag"),
        (CLEAN + "---\nseed: 1\n", "c.yaml:9: a second document"),
        (CLEAN.replace("lr: ", "lr:"), "A colon needs a space after it"),
        (CLEAN.replace("text: 猫", "widths: [1, x]"), "each item of own.widths must be a whole"),
        (CLEAN + "optim.lr: 1\n", "nest it: optim: {lr: ...}"),
        ("- task\n", "a config holds `key: value` lines"),
        ("", "c.yaml: missing key task"),
    ],
)
def test_what_cannot_be_read_is_named(saved, cause):
    assert cause in mistakes(saved)


@pytest.mark.parametrize("space", ["\u00a0", "\u00a0 "])
def test_a_no_break_space_after_a_key_is_the_only_mistake_named(space):
    (message,) = mistakes(CLEAN.replace("task: ", f"task:{space}")).splitlines()
    assert message.startswith("c.yaml:1: a no-break space")


@pytest.mark.parametrize(
    "text", ["no", "007", "1e3", "1.10", "2024-01-01", "2024-13-45", "1:30", "On"]
)
def test_a_text_field_keeps_what_was_typed(text):
    assert load(f"task: t\nown: {{text: {text}, labels: [{text}]}}").own == Own(
        text=text, labels=[text]
    )
    assert load("task: t", f"own.text={text}").own.text == text


def test_numbers_and_switches_read_as_people_mean_them():
    own = load("task: t\nown: {count: 010, number: 3, flag: yes, widths: [1e3, 10_000]}").own
    assert own == Own(count=10, number=3.0, flag=True, widths=(1000, 10000))


@pytest.mark.parametrize(
    "override",
    ["seed=true", "seed=1.5", "seed=-1", "seed=", "seed='1'", "optim.lr=.nan",
     "optim.lr=1e999",
     "optim.lr=0", "own.flag=1", "own.widths=[1, a]", "own.text=[a]", "optim=3",
     "optim.betas=[0.9]", "output_dir=''",
     "output_dir=null", "hardware.device=gpu", "select.metric=test/accuracy"],
)  # fmt: skip
def test_wrong_types_and_ranges_are_refused(override):
    message = mistakes("task: t", override).replace("each item of ", "")
    assert message.startswith(f"command line: {override.partition('=')[0]}")


def test_all_mistakes_come_at_once_with_file_line_and_nearest_key():
    text = "task: t\noptim:\n  lrr: 1\n  l2: -1\nseed: 1\nseed: 2\n"
    text += "train: {batch_size: 3}\nown: {count: x}"
    assert sorted(mistakes(text, "optm.lr=1", "loader.num_workers=atuo").splitlines()) == [
        "c.yaml:3: unknown key optim.lrr. Did you mean optim.lr?",
        "c.yaml:4: optim.l2 must be greater than or equal to 0, got -1.",
        "c.yaml:6: duplicate key seed, first set at c.yaml:5. Keep one of them.",
        "c.yaml:7: unknown key train.batch_size. Did you mean loader.batch_size?",
        "c.yaml:8: own.count must be a whole number, got x.",
        "command line: loader.num_workers must be a whole number or 'auto', got atuo."
        " Did you mean auto?",
        "command line: unknown key optm.lr. Did you mean optim.lr?",
    ]


def test_engine_mistakes_are_listed_without_importing_torch(project):
    Path("c.yaml").write_text("task: image\noptim: {lrr: 1}\nloader: {batch_sise: 3}\nmodel: {}")
    command = [sys.executable, "-X", "importtime", project / "train.py", "-c", "c.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "c.yaml:2: unknown key optim.lrr" in done.stderr
    assert "c.yaml:3: unknown key loader.batch_sise. Did you mean loader.batch_size?" in done.stderr
    assert "pydantic" in done.stderr and "torch" not in done.stderr
    assert os.listdir() == ["c.yaml"]


def test_an_override_of_an_aliased_section_changes_one_place():
    text = "task: t\nx-shared: &a {count: 1, text: a}\nown: *a\nother: {<<: *a, text: b}"
    config = load(text, "own.count=2")
    assert (config.own, config.other) == (Own(count=2, text="a"), Own(count=1, text="b"))


def test_bases_merge_deeply_and_paths_start_at_the_working_directory(tmp_path):
    Path("sub").mkdir()
    Path("sub/a.yaml").write_text("task: t\nseed: 5\nown: {count: 1, text: a, path: here}")
    Path("sub/b.yaml").write_text("base: a.yaml\nown: {count: 2}\nsweep: {space: {seed: [1, 2]}}")
    config = load("base: sub/b.yaml\nseed: 0\nother: {path: ~/x}\nsweep: {space: {optim.lr: [1]}}")
    assert config.own == Own(count=2, text="a", path=tmp_path / "here")
    assert (config.seed, config.other.path) == (0, Path.home() / "x")
    assert config.output_dir == tmp_path / "runs"
    assert config.sweep.space == {"optim.lr": [1]}
    assert "base" not in yaml.safe_load(to_yaml(config))


def test_several_bases_merge_in_order_and_a_shared_one_counts_once():
    Path("common.yaml").write_text("task: t\nseed: 1\ntrain: {epochs: 1, accumulate: 1}")
    Path("a.yaml").write_text("base: common.yaml\nseed: 2\ntrain: {epochs: 2}")
    Path("b.yaml").write_text("base: common.yaml\ntrain: {epochs: 3}")
    Path("top.yaml").write_text("base: [a.yaml, b.yaml]\ntrain: {accumulate: 4}")
    layers, originals = read_layers(Path("top.yaml"))
    config = resolve(layers, Config)
    assert (config.seed, config.train.epochs, config.train.accumulate) == (2, 3, 4)
    assert len(originals) == 4


def test_a_missing_one_of_several_bases_is_named_by_its_line():
    Path("a.yaml").write_text("task: t")
    Path("top.yaml").write_text("base:\n  - a.yaml\n  - b.yaml\n")
    with pytest.raises(InputError, match="top.yaml:3: base: cannot read b.yaml"):
        read_layers(Path("top.yaml"))


def test_a_new_name_drops_only_the_old_names_keys():
    Path("a.yaml").write_text(
        "task: image\nmodel: {hidden: 8}\noptim: {name: sgd, momentum: .9, lr: 2}"
    )
    config = load("base: a.yaml\nmodel: {name: resnet18}", "optim.name=adam", kind=ImageConfig)
    assert (config.model.name, config.optim.name, config.optim.lr) == ("resnet18", "adam", 2)
    text = "base: a.yaml\noptim: {name: adam, momentum: 0.5}"
    assert "applies only when optim.name is sgd" in mistakes(text, kind=ImageConfig)
    Path("a.yaml").write_text("task: image\nmodel: {hiden: 8}")
    assert "a.yaml:2: unknown key" in mistakes(
        "base: a.yaml\nmodel: {name: resnet18}", kind=ImageConfig
    )


def test_a_tasks_defaults_hold_beside_other_keys_but_its_mode_stays_with_its_metric():
    class Tuned(Config):
        train: Train = Train(epochs=200)
        select: Select = Select(metric="val/score", mode="max")

    assert load("task: t\ntrain: {patience: 3}", kind=Tuned).train.epochs == 200
    assert load("task: t", kind=Tuned).select.mode == "max"
    assert load("task: t", "select.metric=val/loss", kind=Tuned).select.mode == "min"
    assert "set select.mode" in mistakes("task: t", "select.metric=val/fid", kind=Tuned)


def test_a_new_metric_drops_the_mode_of_a_saved_config():
    saved = to_yaml(load("task: t", "select.metric=val/accuracy"))
    assert load(saved, "select.metric=val/loss").select.mode == "min"
    assert load(saved, "select.mode=max", "select.metric=val/loss").select.mode == "max"


def test_the_order_of_arguments_drops_no_key():
    assert "applies only when" in mistakes("task: t", "optim.momentum=0.9", "optim.name=adamw")
    assert load("task: t", "optim.momentum=0.9", "optim.name=sgd").optim.momentum == 0.9


BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}, *a{i - 1}]\n" for i in range(1, 25)
)
TOWER = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}]\n" for i in range(1, 99))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (BOMB, "20,000 values"),
        (TOWER, "32 levels"),
        ("a: " + "[" * 500, "32 levels"),
        ("a: &a [*a]", "no finished anchor"),
        ("#" * 300_000, "256 KiB"),
        ("base: c.yaml", "cycle: c.yaml -> c.yaml"),
        ("base: nowhere.yaml", "c.yaml:1: base: cannot read nowhere.yaml"),
    ],
    ids=["bomb", "tower", "nesting", "self", "size", "cycle", "missing"],
)
def test_limits_are_stated(text, limit):
    assert limit in mistakes(text)


def test_a_newer_format_is_refused_before_its_keys_are_judged():
    with pytest.raises(InputError, match="format_version is 3, and this engine reads up to 2"):
        parse([Layer("format_version: 3\ntask: starter\nnew: 1", "c.yaml", True)])


def test_a_config_is_frozen():
    with pytest.raises(ValidationError):
        load("task: t").optim.lr = 1.0


TEXT = st.text() | st.sampled_from(
    ["no", "~", "null", "1e-3", "007", "<<", "a: b", " x", "\u3000", "\x85"]
)


@given(
    st.builds(
        Own,
        text=TEXT,
        number=st.floats(allow_nan=False, allow_infinity=False),
        count=st.integers(-(10**30), 10**30),
        flag=st.booleans(),
        path=st.none() | st.from_regex(r"/[a-z0-9猫#: ]{1,9}", fullmatch=True).map(Path),
        widths=st.lists(st.integers(-(10**9), 10**9)).map(tuple),
        labels=st.lists(TEXT),
        table=st.dictionaries(TEXT, TEXT),
        weights=st.dictionaries(st.integers(0, 99), st.floats(0, 1)),
        day=st.none() | st.dates(),
    )
)
def test_a_saved_config_loads_back_equal(own):
    config = OwnConfig(task="t", output_dir=Path("/runs"), own=own)
    saved = to_yaml(config)
    assert resolve([Layer(saved, "config.yaml", True)], OwnConfig) == config
    assert yaml.safe_load(saved) == config.model_dump(mode="json")


@given(st.text("ab01:-#&*![]{},'\"<|>%?. \t\n", max_size=30))
def test_any_text_gives_a_config_or_a_message(text):
    for layer in (Layer(f"task: t\n{text}", "c.yaml", True), Layer(f"own.labels={text}")):
        try:
            assert isinstance(resolve([Layer("task=t"), layer], OwnConfig), OwnConfig)
        except InputError as error:
            assert str(error).startswith(layer.place)


def test_the_schemas_judge_like_the_engine():
    from engine.config.project import task_names
    from engine.task.discovery import config_type, find_task

    for name in task_names():
        schema = json.loads(json.dumps(json_schema(config_type(find_task(name)))))
        config = resolve(
            read_layers(TEMPLATE / "configs" / f"{name}.yaml")[0], config_type(find_task(name))
        )
        jsonschema.validate(config.model_dump(mode="json") | {"base": "a.yaml"}, schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"optim": {"lrr": 1}}, schema)


class Net(Section):
    hidden: int = 32
    layers: int = 1


def test_a_default_factory_gives_a_sections_defaults():
    class Made(Config):
        wide: Net = Field(default_factory=lambda: Net(hidden=128))
        maybe: Net | None = Field(default_factory=lambda: None)
        same: Net = Field(default_factory=lambda above: Net(hidden=above["wide"].hidden))
        cache: Path = Field(default_factory=lambda: Path("cache"))

    config = load("task: t", kind=Made)
    assert (config.wide.hidden, config.maybe, config.cache) == (128, None, Path.cwd() / "cache")
    config = load("task: t\nwide: {layers: 2}\nsame: {layers: 3}", kind=Made)
    assert (config.wide, config.same) == (Net(hidden=128, layers=2), Net(hidden=128, layers=3))


def test_a_default_that_is_a_subclass_keeps_its_own_defaults():
    class Wide(Net):
        hidden: int = 128

    class ByAccuracy(Select):
        metric: str = "val/accuracy"

    class Made(Config):
        net: Net = Wide()
        select: ByAccuracy = ByAccuracy()

    config = load("task: t\nnet: {layers: 2}", kind=Made)
    assert (config.net.hidden, config.net.layers, config.select.mode) == (128, 2, "max")


def test_what_a_validator_derives_follows_the_written_keys():
    class Derives(Net):
        inner: int = 0

        @model_validator(mode="before")
        @classmethod
        def _four_times(cls, given):
            return {"inner": 4 * given.get("hidden", 32)} | given

    class Made(Config):
        net: Derives = Derives()

    assert load("task: t\nnet: {hidden: 10}", kind=Made).net.inner == 40


def test_any_of_several_aliases_sets_a_key():
    class Made(Config):
        rate: float = Field(default=1.0, validation_alias=AliasChoices("rate", "speed"))

    assert load("task: t\nspeed: 1e-3", kind=Made).rate == 0.001


def test_a_validator_may_read_a_shorthand_or_an_old_key():
    class Renamed(Net):
        @model_validator(mode="before")
        @classmethod
        def _old_key(cls, given):
            return {"hidden" if key == "width" else key: value for key, value in given.items()}

    class Short(Config):
        net: Net = Net()
        old: Renamed = Renamed()

        @field_validator("net", mode="before")
        @classmethod
        def _preset(cls, given):
            return {"hidden": 512} if given == "big" else given

    config = load("task: t\nnet: big\nold: {width: 7}", kind=Short)
    assert (config.net.hidden, config.old.hidden) == (512, 7)
    assert "c.yaml:2: net holds keys such as" in mistakes("task: t\nnet: huge", kind=Short)


def test_aliases_and_unions_of_other_kinds_load_and_load_back():
    class Gru(Section):
        kind: Literal["gru"] = "gru"

    class Lstm(Section):
        kind: Literal["lstm"] = "lstm"
        peepholes: bool = False

    class Varied(Config):
        lambda_: float = Field(default=1.0, alias="lambda")
        cell: Gru | Lstm = Field(default=Gru(), discriminator="kind")
        net: Net | Literal["auto"] = "auto"
        either: Net | Own = Net()

    text = "task: t\nlambda: 1e-3\ncell: {kind: lstm, peepholes: yes}\neither: {text: 007}"
    config = load(text, kind=Varied)
    assert (config.lambda_, config.cell, config.net) == (0.001, Lstm(peepholes=True), "auto")
    assert config.either == Own(text="007") and load(to_yaml(config), kind=Varied) == config
    assert load("task: t", "net.hidden=4", kind=Varied).net == Net(hidden=4)


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "loss mean_squared_error log_loss error_rate word_error_rate loss_total rmse"),
        ("max", "accuracy top_1_accuracy accuracy_top5 roc_auc f1_macro recall@10 win_rate_greedy"),
        (None, "neg_mse neg_log_loss accuracy_drop accuracy_gap drop_in_accuracy error_reduction"),
        (None, "win_loss_ratio accuracy_loss 1-accuracy one_minus_auc steps_to_win loss_std fid"),
    ],
)
def test_a_metrics_direction_is_guessed_only_where_it_is_certain(mode, names):
    for name in names.split():
        if mode:
            assert load("task: t", f"select.metric=val/{name}").select.mode == mode
        else:
            assert "c.yaml:2: set select.mode" in mistakes(
                f"task: t\nselect: {{metric: val/{name}}}"
            )
