"""Arguments, exit codes and terminal output. Each command loads torch as late as it can."""
