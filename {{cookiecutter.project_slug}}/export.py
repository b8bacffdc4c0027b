"""See `python export.py --help`."""

from engine.cli import command, export

if __name__ == "__main__":
    command.run(export.main)
