"""See `python sweep.py --help`."""

from engine.cli import command, sweep

if __name__ == "__main__":
    command.run(sweep.main)
