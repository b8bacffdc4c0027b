"""200 trials that each leak 100 MB: do the trials, the driver or its descriptors grow?"""

import contextlib
import json
import re
import time
from pathlib import Path

import psutil

from scratch import PEERS, harness, in_project, start, timed

with in_project():
    folder = Path("sweep")
    command = ["sweep.py", "-c", "probe.yaml", "--sweep-dir", folder]
    process = start(*command, "probe.do=leak", "probe.y=range(200)")
    driver, memory, descriptors = psutil.Process(process.pid), [], []
    harness.until((folder / "trials" / "0").exists)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            if (count := driver.num_fds()) and (rss := driver.memory_info().rss):
                memory.append(rss / 2**20)
                descriptors.append(count)
        time.sleep(0.05)
    rows = harness.results(folder)
    first, last = (float(row["peak_memory_mb"]) for row in (rows[0], rows[-1]))
    print(f"{sum(row['status'] == 'completed' for row in rows)} trials completed")
    print(f"peak memory: first trial {first} MiB, last {last} MiB ({last / first - 1:+.1%})")
    print(f"driver: {memory[0]:.1f} MiB at the first trial, at most {max(memory):.1f} MiB")
    quarter = len(descriptors) // 4
    early, late = sorted(descriptors[:quarter]), sorted(descriptors[-quarter:])
    print(f"its descriptors: median {early[quarter // 2]} early, {late[quarter // 2]} late")

    for name, style in {"leaking_hydra.py": "hydra", "leaking_argparse.py": "flags"}.items():
        metrics = {"val/loss": r"loss (\S+)", "held": r"MiB (\S+)"}
        script = {"command": ["python", str(PEERS / name)], "style": style, "metrics": metrics}
        Path("script.yaml").write_text(json.dumps({"task": "script", "script": script}))
        timed("sweep.py", "-c", "script.yaml", "--sweep-dir", style, "args.seed=range(30)")
        held = [float(row["held"]) for row in harness.results(Path(style))]
        print(f"{name}, 30 trials: the first holds {held[0]:.0f} MiB, the last {held[-1]:.0f}")
    timed(PEERS / "leaking_hydra.py", "--multirun", "seed=range(30)")
    held = list(map(float, re.findall(r"MiB (\S+)", Path("stdout.txt").read_text())))
    print(f"Hydra's own multirun: the first holds {held[0]:.0f} MiB, the last {held[-1]:.0f}")
