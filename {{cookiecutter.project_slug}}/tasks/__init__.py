"""Your code. `task: NAME` in a config means the module or package `tasks/NAME`."""
