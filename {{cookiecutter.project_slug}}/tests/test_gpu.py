"""The checks that need a real card: `make test-gpu`. Most use the starter task.

With CHECK_DEVICE=cpu they run on the CPU, which tries their own code and says nothing of a GPU.
"""

import contextlib
import csv
import importlib.util
import json
import math
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pynvml
import pytest
import torch

from engine.config.project import task_names
from engine.config.sections import Hardware
from engine.hardware import gpus
from engine.storage import sources
from engine.task.nested import leaves
from engine.training.devices import claims
from engine.training.devices.choosing import torch_build

ON_CPU = os.environ.get("CHECK_DEVICE") == "cpu"
DEVICE = "cpu" if ON_CPU else "cuda"
FOUND = gpus.Survey() if ON_CPU else claims.survey_for(torch_build())
CARDS = claims.usable(Hardware(), FOUND, torch_build())
WHOLE_CARDS = [card for card in CARDS if not card.uuid.startswith("MIG-")]
pytestmark = pytest.mark.skipif(
    not (CARDS or ON_CPU), reason="there is no GPU that this torch can use"
)
two_cards = pytest.mark.skipif(len(WHOLE_CARDS) < 2, reason="needs two GPUs")
two_ranks = pytest.mark.skipif(len(WHOLE_CARDS) < 2 and not ON_CPU, reason="needs two GPUs")
OWN_TASKS = sorted(Path(__file__).with_name("gpu_tasks").glob("*.py"))
# The tasks with the shared loop, and the keys that keep each one short.
SHORT = {
    "starter": [],
    "image": ["data.augment={flip: true, rotate: 10, contrast: 0.2, mixup: 0.2}"],
    "graph": ["data.parts=2"],
    "graph in one batch": ["data.parts=1"],
    "reversi": [
        "play.games=16",
        "play.batches_per_epoch=4",
        "matches={val_games: 8, test_games: 8}",
    ],
    "custom_step": ["train.ema=0.9"],
}
LARGE = ["data.samples=330", "optim={name: sgd, lr: 0.05, momentum: 0.9}"]
LARGE += ["hardware={tf32: false, threads: 1}"]
EXACT = ["train.deterministic=true", "schedule.name=constant"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the project that also has the tasks of gpu_tasks/."""
    folder = tmp_path_factory.mktemp("project")
    for name, source in sources.current_sources().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source)
    for path in OWN_TASKS:
        shutil.copy(path, folder / "tasks")
        config = f"base: starter.yaml\ntask: {path.stem}\n"
        config = "task: capped\n" if path.stem == "capped" else config
        (folder / "configs" / f"{path.stem}.yaml").write_text(config)
    return folder


@pytest.fixture(autouse=True)
def in_project(project, monkeypatch, record_property):
    monkeypatch.chdir(project)
    if ON_CPU:
        monkeypatch.setenv("OMP_NUM_THREADS", "1")  # runs overlap
    record_property("machine", machine())


def machine():
    """Return the heading of gpu_table.py's table."""
    driver = "unknown"
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        driver = pynvml.nvmlSystemGetDriverVersion()
        pynvml.nvmlShutdown()
    cards = f"{' and '.join(card.name for card in CARDS)}, driver {driver}"
    cards = "No GPU: the CPU stands in" if ON_CPU else cards
    return f"{cards}, torch {torch.__version__}, Python {platform.python_version()}"


def python(*command):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done


def train(folder, *arguments, script="train.py", task="starter", device=DEVICE, within="configs"):
    flag = "--run-dir" if script == "train.py" else "--sweep-dir"
    command = [script, "-c", f"{within}/{task}.yaml", flag, folder, f"hardware.device={device}"]
    return python(*command, *arguments).stderr


def together(*runs):
    """Starting Python and CUDA takes most of a run's time, so independent runs overlap."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda run: run(), runs))


def record(folder, name="run.json"):
    return json.loads((folder / name).read_text())


def assert_same_weights(one, two, tolerance):
    weights = [torch.load(folder / "last.pt")["model"] for folder in (one, two)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


def test_checkpoints_hold_only_cpu_tensors(tmp_path):
    train(tmp_path, "train.epochs=2")
    assert record(tmp_path)["resolved"]["device"] == DEVICE
    for name in ("last.pt", "best.pt"):
        tensors = filter(torch.is_tensor, leaves(torch.load(tmp_path / name)))
        assert {tensor.device.type for tensor in tensors} == {"cpu"}


@pytest.mark.parametrize(
    "case", [c for c in SHORT if c.split()[0] in [*task_names(), "custom_step"]]
)
def test_a_deterministic_run_resumes_exactly(tmp_path, case):
    """Each start reads its first batches from RAM, and later ones from the card's copy."""

    def run(folder, epochs):
        keys = [*EXACT, f"train.epochs={epochs}", *SHORT[case]]
        return train(tmp_path / folder, *keys, task=case.split()[0])

    _, log = together(partial(run, "parts", 1), partial(run, "whole", 3))
    assert ("is kept on the GPU" in log) or ON_CPU or case not in ("starter", "image")
    assert "epoch 1/3" not in run("parts", 3)
    assert_same_weights(tmp_path / "parts", tmp_path / "whole", 0)


@pytest.fixture(scope="module")
def large(project, tmp_path_factory):
    """A run of the large task on one card, which several checks share."""
    folder, keys = tmp_path_factory.mktemp("large"), [*LARGE, *EXACT, "train.ema=0.9"]
    with contextlib.chdir(project):
        train(folder, *keys, "train={epochs: 2, keep_state_every_epochs: 1}", task="large")
    return folder


def test_a_checkpoint_written_in_the_background_has_the_state_of_its_step(tmp_path, large):
    train(tmp_path, *LARGE, *EXACT, "train={ema: 0.9, epochs: 1}", task="large")
    assert True in record(large, "seen.json")
    meanwhile, at_rest = torch.load(large / "state-1.pt"), torch.load(tmp_path / "last.pt")
    for state in (meanwhile, at_rest):
        state["moments"] = state["optimizer"]["state"]
    for key in ("model", "ema", "moments"):
        torch.testing.assert_close(meanwhile[key], at_rest[key], rtol=0, atol=0)


def test_the_moving_average_leaves_frozen_weights_alone(large):
    last = torch.load(large / "last.pt")
    assert last["model"].keys() - last["ema"].keys() == {"0.weight", "0.bias"}


def test_a_task_knows_its_device_in_prediction(large):
    (row,) = csv.DictReader(python("predict.py", large, "0.1,0.2").stdout.splitlines())
    assert torch.device(row["device"]).type == DEVICE


def test_an_exported_program_runs_on_the_card(tmp_path, large):
    python("export.py", large, "-o", tmp_path / "model.pt2")
    script = (  # It has a process of its own, since this one would keep the card's memory.
        "import sys, torch; module = torch.export.load(sys.argv[1]).module(); "
        "x, device = torch.rand(3, 2), sys.argv[2]; expected = module(x).to(device); "
        "torch.testing.assert_close(module.to(device)(x.to(device)), expected, rtol=0, atol=1e-4)"
    )
    python("-c", script, tmp_path / "model.pt2", DEVICE)


@two_ranks
def test_fsdp_on_two_cards_matches_one_and_resumes_exactly(tmp_path, large):
    def run(folder, epochs):
        keys = [*LARGE, *EXACT, f"train={{ema: 0.9, epochs: {epochs}}}"]
        keys += ["hardware={strategy: fsdp, devices: 2}"]
        return train(tmp_path / folder, *keys, task="large")

    assert "FSDP gathers 4 block(s)" in run("whole", 2)
    assert_same_weights(tmp_path / "whole", large, 1e-4)
    run("parts", 1)
    assert "epoch 1/2" not in run("parts", 2)
    assert_same_weights(tmp_path / "parts", tmp_path / "whole", 0)


def test_the_lora_recipe_learns_in_bf16_and_generates(tmp_path, monkeypatch):
    """Its base is a small Llama with random weights that reads bytes, so nothing is downloaded."""
    pytest.importorskip("peft", reason='needs pip install ".[recipes]"')
    transformers = pytest.importorskip("transformers")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    base, run = tmp_path / "base", tmp_path / "run"
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=384, num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(base)
    transformers.ByT5Tokenizer().save_pretrained(base)
    keys = [f"model.name={base}", "model={dtype: bfloat16, modules: all-linear}", "optim.lr=0.01"]
    keys += ["hardware={precision: bf16, activation_checkpointing: true}", "train.epochs=1"]
    train(run, *keys, task="lora", within="recipes")
    assert record(run)["metrics"]["val/loss"] < math.log(384) - 0.3  # which guessing would get
    adapter = torch.load(run / "best.pt")["model"]
    assert all("lora_" in name for name in adapter)
    assert {each.dtype for each in adapter.values()} == {torch.float32}
    assert "Tea for two" in python("predict.py", run, "Tea for two").stdout


def test_a_step_does_not_wait_for_the_card(tmp_path):
    keys = ["train={epochs: 2, log_every_steps: 1000, clip_norm: 1, ema: 0.9}", "optim.l2=1e-4"]
    assert "is kept on the GPU" in train(tmp_path, *keys, task="without_waits") or ON_CPU
    assert record(tmp_path, "seen.json") == 10


def test_an_expanded_tensor_is_pinned_with_and_without_workers(tmp_path):
    def run(workers):
        keys = [*EXACT, "train.epochs=1", f"loader.num_workers={workers}"]
        train(tmp_path / str(workers), *keys, task="expanded")

    together(partial(run, 0), partial(run, 1))
    assert_same_weights(tmp_path / "0", tmp_path / "1", 0)


@pytest.mark.skipif("tabular" not in task_names(), reason="needs the tabular task")
def test_the_tabular_task_trains(tmp_path):
    train(tmp_path, "data.name=wine", task="tabular", device="auto")  # which is the CPU
    assert record(tmp_path)["metrics"]["test/accuracy"] > 0.8


@pytest.mark.skipif(not any(card.total_mb for card in CARDS), reason="needs a GPU of known size")
def test_a_real_oom_is_recovered_from(tmp_path):
    # One hidden layer's activations take twice the card's memory.
    samples = 2**18
    hidden = 2 * max(card.total_mb or 0 for card in CARDS) * 2**20 // (4 * samples)
    sizes = [
        f"data.samples={2 * samples}",
        f"loader.batch_size={samples}",
        f"model.hidden={hidden}",
    ]
    log = train(tmp_path, *sizes, "loader.eval_batch_size=256", "train.epochs=1")
    assert "the effective batch is the same" in log
    assert record(tmp_path)["resolved"]["micro_batch"] <= samples // 4


def test_an_oom_in_a_convolution_under_a_memory_cap_changes_no_weight(tmp_path):
    samples = 16 if ON_CPU else 512
    keys = [f"loader.batch_size={samples}", "train.epochs=2", "hardware.tf32=false"]
    run = partial(train, task="capped")
    keys += ["optim.name=sgd", "optim.lr=0.1"]  # Adam would hide a gradient of the wrong size
    log, _ = together(
        partial(run, tmp_path / "capped", *keys, f"cap_mb={samples * 3 // 4}"),
        partial(run, tmp_path / "free", *keys),
    )
    assert "the effective batch is the same" in log
    assert record(tmp_path / "capped")["resolved"]["micro_batch"] <= samples // 2
    assert_same_weights(tmp_path / "capped", tmp_path / "free", 1e-4)


def test_forked_trials_use_the_card_and_give_its_memory_back(tmp_path):
    before = {holder.pid for card in gpus.survey().gpus for holder in card.holders}
    log = train(tmp_path, "seed=0,1,2,3", "sweep.parallel=1", "train.epochs=2", script="sweep.py")
    trials = [record(folder) for folder in tmp_path.glob("trials/*")]
    assert "fresh interpreters" not in log and len(trials) == 4
    assert ON_CPU or len({trial["peak_gpu_memory_mb"] for trial in trials}) == 1
    assert {holder.pid for card in gpus.survey().gpus for holder in card.holders} <= before


def test_parallel_trials_share_one_card(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if ON_CPU else CARDS[0].selector or CARDS[0].uuid)
    keys = ["seed=0,1,2,3", "sweep.parallel=2", "sweep.trials_per_gpu=2"]
    assert "4 trials, 2 at a time" in train(tmp_path, *keys, script="sweep.py")
    trials = [record(folder) for folder in tmp_path.glob("trials/*")]
    assert [trial["resolved"]["device"] for trial in trials] == [DEVICE] * 4
    assert all(trial["metrics"]["val/accuracy"] > 0.9 for trial in trials)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns(tmp_path, precision):
    train(tmp_path, f"hardware.precision={precision}")
    assert record(tmp_path)["metrics"]["test/accuracy"] > 0.9


def test_bf16_stays_bf16_in_the_threads_of_data_parallel(tmp_path):
    keys = [
        "hardware.strategy=dp",
        f"hardware.devices={2 if WHOLE_CARDS[1:] else 1}",
        "train.epochs=1",
    ]
    train(tmp_path, *keys, "hardware.precision=bf16", task="in_threads")
    seen = record(tmp_path, "seen.json")
    assert {dtype for dtype, in_thread in seen if in_thread or ON_CPU} == {"torch.bfloat16"}


def test_evaluation_is_without_tf32_though_the_task_turned_it_on(tmp_path):
    train(tmp_path, "train.epochs=1", task="with_tf32")
    errors = record(tmp_path, "seen.json")  # about 3e-4 with TF32, and 3e-7 without
    assert max(errors["evaluation"]) < 3e-5
    if CARDS and all((card.capability or ()) >= (8, 0) for card in CARDS):
        assert max(errors["training"]) > 3e-5


@pytest.mark.skipif(not importlib.util.find_spec("torch_geometric"), reason="needs torch_geometric")
def test_a_task_that_imports_pyg_trains_on_the_claimed_card(tmp_path):
    wanted = [card.uuid for card in CARDS[-1:]]  # the first is where a run ends up by mistake
    numbers = {gpu.uuid: number for number, gpu in enumerate(FOUND.gpus)}
    device = "cpu" if ON_CPU else f"cuda:{numbers[wanted[0]]}"
    train(tmp_path, "train.epochs=1", task="with_pyg", device=device)
    assert record(tmp_path, "seen.json") == [uuid.partition("-")[2] for uuid in wanted]


def test_one_rank_talks_over_nccl(tmp_path):
    train(tmp_path, task="one_rank")
    backend, gradients, vote = record(tmp_path, "seen.json")
    assert ("gloo" if ON_CPU else "nccl") in backend and vote == 7
    assert gradients == [[[2, 3]], [[0], [0.5]]]  # They are halved, as for two ranks.


@two_ranks
def test_two_ranks_share_transposed_and_sparse_tensors(tmp_path):
    run, same = partial(train, task="irregular"), ["optim.name=sgd", "hardware.tf32=false"]
    run(tmp_path / "one", *same, "train.epochs=1")
    run(tmp_path / "two", *same, "train.epochs=1", "hardware={strategy: ddp, devices: 2}")
    assert_same_weights(tmp_path / "two", tmp_path / "one", 1e-4)


@pytest.mark.parametrize(
    "strategy", [pytest.param("ddp", marks=two_ranks), pytest.param("dp", marks=two_cards)]
)
def test_cards_draw_alike_in_hooks_and_differently_in_the_model(tmp_path, strategy):
    keys = [f"hardware={{strategy: {strategy}, devices: 2}}", "train.epochs=1"]
    train(tmp_path, *keys, task="drawing")
    ranks = record(tmp_path, "seen.json")
    assert len(ranks[0]["hook"]) == 19 and ranks[0]["hook"] == ranks[-1]["hook"]
    in_model = [tuple(draw) for rank in ranks for draw in rank["model"]]
    assert len(set(in_model)) == len(in_model) >= 2 * 19


@pytest.mark.parametrize(
    ("strategy", "devices"),
    [("dp", 1), pytest.param("dp", 2, marks=two_cards), pytest.param("ddp", 2, marks=two_ranks)],
)
def test_several_cards_match_one(tmp_path, strategy, devices):
    same = ["train.epochs=1", "hardware.tf32=false"]
    many = [f"hardware.strategy={strategy}", f"hardware.devices={devices}"]
    together(
        partial(train, tmp_path / "one", *same), partial(train, tmp_path / "many", *same, *many)
    )
    assert_same_weights(tmp_path / "many", tmp_path / "one", 1e-4)


def test_a_compiled_model_matches_the_plain_one(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool takes longer to start
    # 60 divides the training set, so that one shape is compiled.
    same = ["train.epochs=1", "hardware.tf32=false", "loader.batch_size=60", "optim.name=sgd"]
    together(
        partial(train, tmp_path / "plain", *same),
        partial(train, tmp_path / "compiled", *same, "hardware.compile=true"),
    )
    assert list(tmp_path.glob("kernels/*/*.py"))
    assert_same_weights(tmp_path / "compiled", tmp_path / "plain", 1e-4)
