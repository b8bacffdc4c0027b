"""A general task that waits for the file `open-<gate>`, and then scores what its code says.

The score is ONES here, plus the tens of `helper.py` at the project's top, which is imported late.
"""

import shutil
import time
from pathlib import Path

from engine import Config, Section, Task

ONES = 1


class Data(Section):
    path: Path | None = None


class GatedConfig(Config):
    data: Data = Data()
    gate: int = 0
    copies_folder: bool = False


class Gated(Task):
    config: GatedConfig

    def fit(self, run):
        model, gate = run.dir / "model.txt", self.config.gate
        if self.config.copies_folder:
            shutil.copytree(run.dir, "backup")
        if self.config.data.path:
            (self.config.data.path / f"cache-{gate}.bin").touch()
        Path(f"waiting-{gate}").touch()
        while not Path(f"open-{gate}").exists():
            print("waiting", flush=True)
            time.sleep(0.05)
        model.write_text(str(gate))
        from helper import TENS

        beside = Path(__file__).parents[1] / "data" / "hundreds.txt"
        return {"val/loss": ONES + 10 * TENS + 100 * int(beside.read_text())}
