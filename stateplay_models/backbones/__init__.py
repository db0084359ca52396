"""Backbones: the VAE, text encoder and DiT that a world model builds on. Importing this loads no heavy library."""

from pathlib import Path

from stateplay_models.backbones.base import Backbone
from stateplay_models.configs import TINY, WAN
from stateplay_models.errors import UserError
lazy from stateplay_models.backbones.tiny import TinyBackbone
lazy from stateplay_models.backbones.wan.backbone import WanBackbone


def open_backbone(name_or_directory: str = WAN) -> Backbone:
    """Return the backbone for a value of --backbone. Nothing is read or downloaded until a part is loaded."""
    if name_or_directory == TINY:
        return TinyBackbone()
    if name_or_directory == WAN:
        return WanBackbone(None)
    directory = Path(name_or_directory)
    if not directory.is_dir():
        raise UserError(f"--backbone {name_or_directory} is neither {WAN}, {TINY} nor a directory of Wan's weights.")
    return WanBackbone(directory.resolve())
