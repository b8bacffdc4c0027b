import os
import subprocess
import sys

import pytest

from engine.hardware import budget


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/cpu.max": "150000 100000\n",
            "sys/fs/cgroup/job/memory.max": f"{300 * 2**20}\n",
            "sys/fs/cgroup/job/memory.stat": f"anon {100 * 2**20}\nfile {150 * 2**20}\n",
        },
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/job\n2:memory:/job\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "100000\n",
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": f"{300 * 2**20}\n",
            "sys/fs/cgroup/memory/job/memory.stat": f"total_rss {100 * 2**20}\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_budgets_follow_cgroups(tmp_path, files):
    assert budget.cpu_cores(tmp_path) == len(os.sched_getaffinity(0))
    write(tmp_path, files)
    assert (budget.cpu_cores(tmp_path), budget.free_memory_mb(tmp_path)) == (1, 200)


def test_budgets_follow_slurm(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "123")
    assert (budget.cpu_cores(), budget.free_memory_mb()) == (1, 123)


REUSE = """
import resource
from engine.hardware import budget
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * 2**16 for _ in range(500)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
budget.reuse_freed_memory()
print(faults(), faults())
"""


@pytest.mark.parametrize("own_settings", [{}, {"MALLOC_TRIM_THRESHOLD_": "0"}])
def test_freed_memory_is_reused_unless_the_user_has_tuned_malloc(project, own_settings):
    output = subprocess.check_output([sys.executable, "-c", REUSE], cwd=project, env=own_settings)
    first, second = map(int, output.split())
    assert (second < first / 10) == (not own_settings)


AT_EXIT = """
import atexit, psutil
from engine.cli import command
from engine.hardware import budget
def show():
    print(psutil.Process().memory_info().rss // budget.MB)
def main(argv):
    budget.reuse_freed_memory()
    blocks = [b"x" * budget.MB for _ in range(100)]
    show()
atexit.register(show)
command.run(main)
"""


def test_a_command_gives_its_freed_memory_back_before_the_interpreter_exits(project):
    output = subprocess.check_output([sys.executable, "-c", AT_EXIT], cwd=project, env={})
    working, exiting = map(int, output.split())
    assert working - exiting > 90
