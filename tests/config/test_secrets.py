"""A value whose key says that it is a secret is not shown."""

from pathlib import Path

import pytest

from engine.config import secrets
from harness import contents

SECRET = "hf_0123456789"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


@pytest.mark.parametrize(
    "values",
    [
        {"args": {"hf_token": SECRET}},
        {"apiKey": SECRET, "note": f"with {SECRET}"},
        {"db": {"PASSWORD": [SECRET]}},
        {"command": f"python main.py --api-key {SECRET}"},
        {"command": ["env", f"HF_TOKEN={SECRET}", "python"]},
        {"url": f"postgresql://me:{SECRET}@host/db"},
    ],
)
def test_a_secret_is_masked_wherever_it_stands(values):
    assert repr(secrets.masked(values)) == repr(values).replace(SECRET, "***")


def test_the_tokens_of_a_vocabulary_are_no_secrets():
    values = {"max_tokens": 100_000, "pad_token": "<padding>", "tokenizer": "bert-base", "key": "k"}
    assert secrets.masked(values) == values


def test_a_number_of_tokens_is_no_secret_but_a_password_of_digits_is():
    values = {"n_token": 100_000, "command": ["model.max_token=200000"], "loss": "0.100000200000"}
    assert secrets.masked(values) == values
    assert secrets.masked({"password": 123456, "a": "123456"}) == {"password": "***", "a": "***"}


def test_a_program_gets_its_secrets_and_nothing_that_is_shown_has_them(cli):
    Path("app").mkdir()
    Path("app/.gitignore").write_text("keys.py\n")
    Path("app/keys.py").write_text("KEY = 'in a file that git ignores'")
    Path("app/main.py").write_text(
        f"import keys, sys\nprint(sys.argv, 'loss', int(len(sys.argv[2]) == {len(SECRET)}))"
    )
    script = "{command: python app/main.py, metrics: {val/loss: 'loss (\\d)'}}"
    Path("c.yaml").write_text(f"task: script\nscript: {script}\nargs: {{hf_token: {SECRET}}}")
    run = cli.run("train.py", "-c", "c.yaml", "--run-dir", "runs/a", "args.hf_token=hf_9876543210")
    assert run.result["metrics"] == {"val/loss": 1}
    Path("app/keys.py").write_text("KEY = 'in a file that git ignores, too'")
    sweep = cli.run("sweep.py", "-c", "c.yaml", "--sweep-dir", "runs/b", "args.lr=1,2")
    table = cli.run("compare.py", "runs/a", "runs/b/trials/0")
    cli.run("compare.py", "runs/a", "runs/b/trials/0", "-o", "runs/both.html")
    cli.run("compare.py", "runs/a", "-o", "runs/one.html")

    kept = contents("runs")
    assert not [path for path in kept if b"that git ignores'" in kept[path]]
    shown = [
        text.decode() for path, text in kept.items() if path.suffix in (".log", ".html", ".csv")
    ]
    for text in [*shown, *(each.out + each.err for each in (run, sweep, table))]:
        assert SECRET not in text and "9876543210" not in text and "git ignores, too" not in text


def test_a_prediction_that_equals_a_supposed_secret_stays_whole(cli, own):
    own("""
    from tasks import starter

    class Data(starter.Data):
        fallback_token: str = "outside"

    class OwnConfig(starter.StarterConfig):
        data: Data = Data()

    class Own(starter.Starter):
        config: OwnConfig
    """)("optim.lr=0.01")
    assert cli.run("predict.py", "run", "5,5").out.splitlines()[1] == '"5,5",outside'


def test_a_run_does_not_hold_the_secret_of_another_config(cli, gated):
    for name in ("configs/other.yaml", "recipes/mine.yaml", "mine.yml"):
        (cli.project / name).write_text(f"args:\n  hf_token: {SECRET}")
    cli.train("toy", "run")
    assert Path("run/code/configs/starter.yaml").exists()
    assert not [path for path, content in contents("run").items() if SECRET.encode() in content]
