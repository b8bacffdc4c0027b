"""The training loop, there to be read and edited. Begin with loop.py and step.py."""
