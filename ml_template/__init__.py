"""The `ml-template` command: cookiecutter, on the copy of the template that the wheel holds."""

import sys
from pathlib import Path

from cookiecutter import cli

TEMPLATE = Path(__file__).with_name("ml-template")


def main() -> None:
    cli.main([str(TEMPLATE), *sys.argv[1:]], prog_name="ml-template")
