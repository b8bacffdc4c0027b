"""Many runs of one task, each in a process of its own. No torch."""
