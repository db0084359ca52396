"""Generating video: the Python API, `sample`, previews, and `check`.

To follow an action to a frame, read world_model.py, rollout.py and sampler.py, in that order.
"""
