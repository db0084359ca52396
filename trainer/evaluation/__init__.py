"""The `evaluate` command: scoring checkpoints on the same unseen clips, and comparing them. Start at command.py."""
