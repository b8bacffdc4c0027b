"""What you implement: `Task`, the supervised hooks and `BatchSource`, and how they are found."""
