"""The `profile` and `doctor` commands: the time of each operation, and the health of each kernel."""
