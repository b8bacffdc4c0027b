import getpass
import logging
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch

import fake_nvml
from engine import InputError
from engine.cli import command
from engine.config.layers import Layer, read_layers
from engine.config.load import parse
from engine.config.sections import Hardware
from engine.errors import RunError
from engine.hardware import gpus
from engine.runner import loading
from engine.training.devices import choosing, claims, memory
from fake_nvml import card
from harness import ROOT, TEMPLATE, until

BUILD = claims.TorchBuild("13.0", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"])
FULL = {"used": 11013, "holders": [(os.getppid(), 11000), (2**22 + 1, None)]}


@pytest.fixture
def machine(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "engine")
    monkeypatch.setattr(logging.getLogger("engine"), "propagate", True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that it is restored
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(choosing, "torch_build", lambda: BUILD)
    monkeypatch.setattr(gpus, "_ask_cuda", list)
    yield lambda *cards, **driver: fake_nvml.install(cards, monkeypatch.setattr, **driver)
    claims.release()


def chosen(**hardware):
    claims.release()
    return [each.index for each in claims.claim(Hardware(**hardware), BUILD)]


def test_the_idle_card_is_taken_and_the_full_one_hidden_before_cuda_starts(machine):
    machine(card(**FULL), card())
    where = choosing.choose_devices(Hardware())
    assert (where.device, where.gpus, where.strategy) == ("cuda", ("RTX 2080 Ti",), "single")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-11aa-bb" and not torch.cuda.is_initialized()


def test_an_idle_card_that_torch_cannot_use_beside_a_full_one(machine):
    machine(card(**FULL), card("GTX 1080 Ti", (6, 1)))
    with pytest.raises(RunError) as caught:
        chosen()
    message = str(caught.value)
    assert "6 of 11,019 MiB free" in message and "it is sm_61" in message
    assert f"pid {os.getppid()} (" in message and f"user {getpass.getuser()}" in message
    assert "holds 11,000 MiB" in message and "(not visible from here) holds an unknown" in message


def test_several_cards_go_by_free_memory(machine, caplog):
    machine(
        card(used=5000), card("GTX 1080 Ti", (6, 1)), card(**FULL), card(used=100), card(used=9000)
    )
    assert chosen(devices=2) == [3, 0]
    assert "Passing over GPU 1" in caplog.text
    assert chosen(devices="all") == [3, 0, 4]
    assert choosing.choose_devices(Hardware(devices=2)).strategy == "ddp"


@pytest.mark.parametrize(
    ("mask", "visible"),
    [("2,0", [2, 0]), ("GPU-11", [1]), ("1,7,0", [1]), ("", []), ("-1", []), ("GPU-", [])],
)
def test_cuda_visible_devices_is_respected(machine, monkeypatch, mask, visible):
    machine(card(), card(), card())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert chosen(devices="all") == visible
    if visible:
        assert chosen(device="cuda:0") == visible[:1]


def test_among_unlike_cards_a_number_means_what_cuda_says(machine, monkeypatch):
    machine(card(), card("A100", (8, 0)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(gpus, "_ask_cuda", lambda: ["GPU-11aa-bb"])
    assert chosen() == [1]


@pytest.mark.parametrize("hardware", [{"device": "cuda:1"}, {"devices": 2}])
def test_asking_for_an_absent_gpu_is_an_error(machine, hardware):
    machine(card())
    with pytest.raises(InputError, match="more GPUs than there are"):
        chosen(**hardware)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_without_a_gpu_auto_takes_the_cpu_and_asking_for_one_exits_2(cli, device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert (
        device in cli.train("starter", "run", f"hardware.device={device}", status=2, **hidden).err
    )
    assert not os.listdir()
    assert "on the CPU" in cli.train("starter", "run", "train.epochs=1", **hidden).err


def test_an_old_driver_is_named(machine, caplog):
    machine(card(), driver_cuda=12040)
    assert chosen() == [] and "needs CUDA 13.0 and the driver runs up to 12.4" in caplog.text


def test_the_drivers_errors_cost_only_the_card_that_they_concern(machine):
    silent = {"ComputeRunningProcesses": pynvml.NVML_ERROR_NO_PERMISSION}
    machine(
        card(lost=True),
        card(mode=pynvml.NVML_COMPUTEMODE_PROHIBITED),
        card(mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, holders=[(1, 300)]),
        card(errors=silent, used=9000),
    )
    assert chosen(devices="all") == [3]


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_NOT_SUPPORTED])
@pytest.mark.parametrize("query", ["MemoryInfo", "ComputeMode", "Name", "CudaComputeCapability"])
def test_a_refused_query_bars_no_card(machine, caplog, query, code):
    machine(card(errors={query: code}))
    assert choosing.choose_devices(Hardware(device="cuda")).device == "cuda"
    assert ("unknown" in caplog.text) == (query in ("MemoryInfo", "Name"))
    assert "1,500 MiB ours" in memory.share_of(gpus.survey().gpus[0], reserved_mb=1500)


def test_a_partitioned_card_offers_its_slices(machine):
    whole = card(slices=[1, 2], errors={"MemoryInfo": pynvml.NVML_ERROR_NO_PERMISSION})
    machine(whole, card(used=9000, is_slice=True), card(used=10, is_slice=True))
    assert choosing.choose_devices(Hardware()).uuids == ()  # CUDA may report the whole card's
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "MIG-22aa-bb"
    assert len(chosen(devices="all")) == 1 and claims.count_with_room(Hardware(), BUILD) == 2
    with pytest.raises(InputError, match="1 can be used"):
        chosen(devices=2)


def test_a_jetsons_uuid_is_no_mask(machine, monkeypatch):
    machine(card("Orin (nvgpu)", (8, 7)))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", lambda _: "54d0709b-aa-bb")
    assert chosen() == [0] and os.environ["CUDA_VISIBLE_DEVICES"] == "0"


def test_a_second_run_in_a_notebook_keeps_the_card_that_cuda_has(machine):
    machine(first := card(), card(used=10))
    with command._own_environment():
        assert choosing.choose_devices(Hardware()).uuids == ("GPU-00aa-bb",)
    first.used = 500  # by the first run's context
    claims.reserve(Hardware(), BUILD)
    assert choosing.choose_devices(Hardware()).uuids == ("GPU-00aa-bb",)


STAND_IN_TORCH = """
from types import SimpleNamespace as Object
cuda = Object(device_count=lambda: 2, get_device_properties=lambda n: Object(name="Orin", uuid=n))
"""


@pytest.mark.parametrize("kind", ["no NVML", "NVML lists none", "ROCm", "ROCm with its own mask"])
def test_torch_lists_the_gpus_that_nvml_cannot(machine, monkeypatch, caplog, kind):
    Path("torch.py").write_text(STAND_IN_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    monkeypatch.setattr(gpus, "has_driver", lambda: True)
    monkeypatch.setattr(gpus, "_START_CUDA", "")
    gpus.ask_torch.cache_clear()
    if kind == "NVML lists none":
        machine()
    if "ROCm" in kind:
        monkeypatch.setattr(choosing, "torch_build", lambda: claims.TorchBuild(None, [], True))
    monkeypatch.setenv(name := f"{'HIP' if 'own' in kind else 'CUDA'}_VISIBLE_DEVICES", "5,3")
    where = choosing.choose_devices(Hardware(device="cuda:1"))
    assert (where.device, where.gpus, os.environ[name]) == ("cuda", ("Orin",), "3")
    assert "free memory and other users unknown" in caplog.text
    gpus.ask_torch.cache_clear()


def test_a_reserved_card_is_kept_though_another_has_since_got_more_room(machine):
    machine(first := card(used=5000), card(used=1000))
    assert claims.reserve(Hardware(), BUILD) and os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-11aa-bb"
    first.used = 0
    assert choosing.choose_devices(Hardware(device="cuda")).uuids == ("GPU-11aa-bb",)


def test_a_task_may_still_set_the_mask_or_prefer_the_cpu(machine):
    machine(card(used=5000), card())
    claims.reserve(Hardware(), BUILD)
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    assert choosing.choose_devices(Hardware()).uuids == ("GPU-00aa-bb",)
    assert choosing.choose_devices(Hardware(device="cpu")).device == "cpu"
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    claims.release()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"


def test_a_run_ends_if_cuda_gives_it_another_card_than_it_took(machine, monkeypatch):
    machine(card(**FULL), card())
    where, seen = choosing.choose_devices(Hardware()), SimpleNamespace(uuid="11aa-bb")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: seen)
    choosing._require_claimed(where, [0])
    seen.uuid = "00aa-bb"
    with pytest.raises(InputError, match="took GPU-11aa-bb, but CUDA gives it GPU-00aa-bb"):
        choosing._require_claimed(where, [0])


@pytest.mark.parametrize("task", ["starter", "tabular"])
def test_the_wait_for_a_card_comes_after_the_checks_and_only_if_one_is_needed(
    machine, caplog, task
):
    machine(card(**FULL), second := card(**FULL))
    patient = ["hardware.wait_seconds=60"]
    layers = read_layers(TEMPLATE / "configs" / f"{task}.yaml", patient)[0]
    if task == "tabular":  # whose auto is the CPU
        assert loading.load_when_free(parse(layers)).hardware.device == "cpu"
        assert "Waiting" not in caplog.text
        return
    with pytest.raises(InputError, match="model.hiden"):
        loading.load_when_free(parse([*layers, Layer("model.hiden=3")]))
    claims.release()

    def make_room():
        until(lambda: "Waiting" in caplog.text)
        second.used = 0

    threading.Thread(target=make_room).start()
    loading.load_when_free(parse(layers))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-11aa-bb"


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [((8, 9), "sm_86", True), ((8, 0), "sm_86", False), ((9, 0), "sm_86", False),
     ((9, 0), "compute_86", True), ((9, 0), "sm_90a", True), ((12, 1), "sm_120", True)],
)  # fmt: skip
def test_which_builds_run_on_which_cards(capability, built, runs):
    found, build = gpus.Survey(driver_cuda=13000), claims.TorchBuild("12.8", [built])
    assert (claims.why_unusable(gpus.Gpu(0, "", "", capability), found, build) == "") is runs


def test_it_can_wait_for_a_card(machine, caplog):
    machine(busy := card(**FULL))
    threading.Timer(0.3, setattr, (busy, "used", 0)).start()
    assert chosen(wait_seconds=5.0) == [0] and "Waiting" in caplog.text


CLAIM = """
import fake_nvml
from engine.config.sections import Hardware
from engine.training.devices.claims import TorchBuild, claim
fake_nvml.install([fake_nvml.card(), fake_nvml.card(used=10)])
print(claim(Hardware(), TorchBuild("13.0", ["sm_75"]))[0].index, flush=True)
input()
"""


def test_runs_started_together_take_different_cards_until_they_die():
    environment = os.environ | {"PYTHONPATH": f"{TEMPLATE}:{ROOT / 'tests'}"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    runs = [
        subprocess.Popen([sys.executable, "-c", CLAIM], env=environment, **pipes) for _ in range(4)
    ]
    cards = [int(run.stdout.readline()) for run in runs]
    assert sorted(cards) == [0, 0, 1, 1]
    for run in (run for run, index in zip(runs, cards, strict=True) if index == 1):
        run.kill()
        run.wait()
    assert (
        subprocess.check_output([sys.executable, "-c", CLAIM], env=environment, input=b"\n")
        == b"1\n"
    )
    for run in runs:
        run.communicate(b"\n")


def test_the_oom_message_tells_ours_from_theirs(machine):
    machine(card(used=11000, holders=[(os.getpid(), 2000), (1, 8990)]))
    message = memory.share_of(gpus.survey().gpus[0], reserved_mb=1500)
    assert "2,000 MiB ours, 9,000 MiB other processes'" in message and "pid 1 (" in message


def test_doctor_lists_cards_and_their_holders(machine, capsys):
    from engine.cli import doctor

    machine(card(**FULL), card("GTX 1080 Ti", (6, 1)))
    doctor.main([])
    out = capsys.readouterr().out
    assert "m old) holds 11,000 MiB" in out and "passed over, since it is sm_61" in out
    assert all(word in out for word in ("CPU", "RAM", "/dev/shm", "Disk")) and not list(
        Path().iterdir()
    )
