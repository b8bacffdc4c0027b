"""CPU, memory and GPU budgets. No torch."""
