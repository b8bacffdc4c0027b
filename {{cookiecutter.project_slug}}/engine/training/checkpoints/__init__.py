"""Reading and writing checkpoints. What a run puts into them is in training/saving.py."""
