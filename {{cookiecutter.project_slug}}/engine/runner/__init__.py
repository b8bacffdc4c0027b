"""One run of any task: deciding what to do, training, and keeping its record."""
