"""See `python train.py --help`."""

from engine.cli import command, train

if __name__ == "__main__":
    command.run(train.main)
