"""See `python compare.py --help`."""

from engine.cli import command, compare

if __name__ == "__main__":
    command.run(compare.main)
