"""`make test-gpu`: run test_gpu.py, and print its results as a Markdown table.

Any arguments go to pytest.
"""

import re
import sys
from pathlib import Path

import pytest


class Table:
    def __init__(self):
        self.rows, self.machine = [], ""

    def pytest_runtest_logreport(self, report):
        self.machine = dict(report.user_properties).get("machine", self.machine)
        if report.when == "call" or not report.passed:
            check = report.head_line.removeprefix("test_").replace("_", " ").replace("[", " [")
            check = re.sub(r"\b(cpu|oom|nccl|tf32|fsdp)\b", lambda word: word[0].upper(), check)
            check = check.replace(" lora ", " LoRA ")
            result = report.longrepr[2].replace("Skipped", "skipped") if report.skipped else ""
            result = result or ("passed" if report.passed else "**failed**")
            self.rows.append(
                f"| {check[0].upper()}{check[1:]} | {result} | {report.duration:.0f} |"
            )

    def __str__(self):
        if not self.machine:
            return "No GPU check has run."
        return "\n".join(
            [self.machine, "", "| Check | Result | Seconds |", "|---|---|--:|", *self.rows]
        )


if __name__ == "__main__":
    table = Table()
    status = pytest.main([str(Path(__file__).with_name("test_gpu.py")), *sys.argv[1:]], [table])
    print(f"\n{table}\n")
    sys.exit(status)
