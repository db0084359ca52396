"""Assembling a new or resumed run: its job, its model and objective, and its training step."""
