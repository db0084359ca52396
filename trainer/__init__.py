"""Training and sampling. `python -m trainer --help` lists the commands."""

lazy from trainer.inference.world_model import Episode, WorldModel

__all__ = ["Episode", "WorldModel"]
