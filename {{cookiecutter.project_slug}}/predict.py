"""See `python predict.py --help`."""

from engine.cli import command, predict

if __name__ == "__main__":
    command.run(predict.main)
