"""Drawing an overlay of the pressed buttons and the axis values on frames."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import torch
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from stateplay_models.action_space import ActionSpace

PRESSED_COLORS = {"background": (255, 220, 0, 255), "text": (0, 0, 0)}
RELEASED_COLORS = {"background": (0, 0, 0, 150), "text": (200, 200, 200)}
AXIS_BAR_COLOR = (0, 110, 255, 255)
FONT_PATH = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))  # has arrows, shapes and most alphabets
MIN_FONT_SIZE = 9
FRAME_HEIGHT_PER_FONT_SIZE = 26


class _Box(NamedTuple):
    """A label's rectangle in pixels, with inclusive edges."""

    left: int
    top: int
    right: int
    bottom: int


def get_button_labels(names: Sequence[str]) -> list[str]:
    """Return a label for each name. A name with a character that the font lacks becomes its position: #1, #2."""
    charmap = FT2Font(FONT_PATH).get_charmap()
    labels = []
    for position, name in enumerate(names, 1):
        is_drawable = all(ord(character) in charmap for character in name)
        labels.append(name if is_drawable else f"#{position}")
    return labels


def draw_actions(frames: np.ndarray, rows: np.ndarray, actions: ActionSpace) -> np.ndarray:
    """Return a copy of uint8 `frames` [T, H, W, 3] with a label for each action of `rows` [T, N] along the bottom.

    A pressed button is highlighted. An axis has a bar from its centre to the scaled value that the model receives.
    """
    _, height, width, _ = frames.shape
    font_size = max(MIN_FONT_SIZE, height // FRAME_HEIGHT_PER_FONT_SIZE)
    font = ImageFont.truetype(FONT_PATH, font_size)
    labels = get_button_labels(actions.names)
    label_widths = [round(font.getlength(label)) + font_size // 2 for label in labels]
    boxes = _arrange_boxes(label_widths, font_size + 3, height, width)
    encoded_rows = actions.encode(torch.as_tensor(rows, dtype=torch.float32)).clamp(-1, 1).tolist()

    output = np.empty_like(frames)
    for frame_index, (frame, values) in enumerate(zip(frames, encoded_rows, strict=True)):
        image = Image.fromarray(frame)
        draw = ImageDraw.Draw(image, "RGBA")
        for action_index, (label, box, value) in enumerate(zip(labels, boxes, values, strict=True)):
            is_button = action_index < len(actions.buttons)
            colors = PRESSED_COLORS if is_button and value > 0.5 else RELEASED_COLORS
            draw.rectangle(box, colors["background"])
            if not is_button and value != 0:
                _draw_axis_bar(draw, box, value)
            draw.text((box.left + font_size // 4, box.top), label, colors["text"], font)
        output[frame_index] = image
    return output


def _arrange_boxes(label_widths: Sequence[int], line_height: int, frame_height: int, frame_width: int) -> list[_Box]:
    """Wrap the labels into lines that end at the bottom of the frame, with one pixel between labels."""
    boxes = []
    left = 0
    top = 0
    for label_width in label_widths:
        if left > 0 and left + label_width > frame_width:
            left = 0
            top += line_height
        boxes.append(_Box(left, top, left + label_width - 1, top + line_height - 2))
        left += label_width + 1
    vertical_offset = frame_height - (top + line_height)
    return [box._replace(top=box.top + vertical_offset, bottom=box.bottom + vertical_offset) for box in boxes]


def _draw_axis_bar(draw: ImageDraw.ImageDraw, box: _Box, value: float) -> None:
    center_x = (box.left + box.right) / 2
    value_x = (box.left + box.right + value * (box.right - box.left)) / 2
    draw.rectangle((min(center_x, value_x), box.top, max(center_x, value_x), box.bottom), AXIS_BAR_COLOR)
