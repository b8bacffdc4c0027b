"""What a sweep stores: its trials and their results."""
