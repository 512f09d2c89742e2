"""One module per command. Each command is also a Python function."""
