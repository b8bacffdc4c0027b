"""Writing a trained model as a file that works without this project, and checking that file."""
