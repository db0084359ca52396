"""A run's directory and its resumable states."""
