"""See `python doctor.py --help`."""

from engine.cli import command, doctor

if __name__ == "__main__":
    command.run(doctor.main)
