"""A contact sheet: one image of all frames of a clip, with the actions and the state that the cache holds for them."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from cache.clip_names import format_clip_name
from cache.inspection.source_frames import read_source_frames
from cache.io.output_images import write_image
from cache.reader import ClipDataset
from cache.video.drawing import FONT_PATH, draw_actions
from stateplay_models.errors import UserError

THUMBNAIL_WIDTH = 256
COLUMN_COUNT = 10
MARGIN = 2
FONT_SIZE = 11
CAPTION_HEIGHT = FONT_SIZE + 5


def write_contact_sheet(clips: ClipDataset, index: int, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"--contact_sheet {path} must end in .png or .jpg.")
    record = clips.records[index]
    game = clips.spec.game
    thumbnail_height = round(THUMBNAIL_WIDTH * clips.spec.height / clips.spec.width)
    # The frames come from the video, because decoding the latents would need the VAE.
    source = read_source_frames(clips, index, (thumbnail_height, THUMBNAIL_WIDTH))
    thumbnails = source.frames.numpy()
    if record.has_actions:
        thumbnails = draw_actions(thumbnails, clips.read_actions(index).numpy(), game.actions)

    title = f"{format_clip_name(record)}. A frame's highlighted actions lead to the next frame."
    captions = [f"frame {frame_index}" for frame_index in source.frame_indices]
    if record.has_state:
        title += f" State: {' '.join(game.state_columns)}."
        states = game.denormalize_state(clips.read_state(index).numpy())
        for row_index, state in enumerate(states):
            captions[row_index] += ": " + " ".join(f"{value:.4g}" for value in state)
    write_image(path, _draw_grid(title, thumbnails, captions), "--contact_sheet")


def _draw_grid(title: str, thumbnails: np.ndarray, captions: list[str]) -> Image.Image:
    cell_width = THUMBNAIL_WIDTH + MARGIN
    cell_height = CAPTION_HEIGHT + thumbnails.shape[1]
    row_count = math.ceil(len(thumbnails) / COLUMN_COUNT)
    image = Image.new("RGB", (COLUMN_COUNT * cell_width, CAPTION_HEIGHT + row_count * cell_height), "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.truetype(FONT_PATH, FONT_SIZE)
    draw.text((MARGIN, MARGIN), title, "black", font)
    for index, (thumbnail, caption) in enumerate(zip(thumbnails, captions, strict=True)):
        row, column = divmod(index, COLUMN_COUNT)
        left = column * cell_width
        top = CAPTION_HEIGHT + row * cell_height
        draw.text((left + MARGIN, top + MARGIN), caption, "black", font)
        image.paste(Image.fromarray(thumbnail), (left, top + CAPTION_HEIGHT))
    return image
