"""See `python evaluate.py --help`."""

from engine.cli import command, evaluate

if __name__ == "__main__":
    command.run(evaluate.main)
