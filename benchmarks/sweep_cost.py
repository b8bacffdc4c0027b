"""What a trial costs, one at a time, in a sweep of 100 and one of 1,000.

The trial trains the starter task for one short epoch. The cost is the time from the first trial's
start to the last one's end, over the trials. So it includes the training, and bounds the overhead.
"""

from pathlib import Path

from scratch import in_project, timed

with in_project():
    costs = []
    for trials in (100, 1000):
        folder = Path(f"sweep-{trials}")
        command = ["sweep.py", "-c", "configs/starter.yaml", "--sweep-dir", folder]
        command += [f"seed=range({trials})", "train.epochs=1", "data.samples=320"]
        whole = timed(*command, "sweep.parallel=1", "hardware.threads=1")
        began = min(path.stat().st_mtime for path in folder.glob("trials/0/*"))
        costs.append(((folder / "results.csv").stat().st_mtime - began) / trials)
        print(
            f"{trials} trials: {costs[-1]:.3f} s each; the whole command {whole:.1f} s", flush=True
        )
    print(f"ratio of 1,000 to 100: {costs[1] / costs[0]:.2f}")
