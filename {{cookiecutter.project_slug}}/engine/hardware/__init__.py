"""How much of the CPU, the memory and the GPUs is ours. No torch."""
