"""Resizing, reading and drawing on images, and writing videos."""

import av
import numpy as np
import pytest
import torch
from diffsynth.core.data.operators import ImageCropAndResize
from PIL import ExifTags, Image
from recordings import make_numbered_frame

from cache.game import SF3
from cache.spec import ClipSpec
from cache.video.alpha import composite_on_black
from cache.video.drawing import PRESSED_COLORS, draw_actions
from cache.video.frames import fit_frames, read_image
from cache.video.write import open_video_writer, write_video
from stateplay_models.action_space import ActionSpace
from stateplay_models.errors import UserError

SPEC = ClipSpec(32, 64, 5, 20.0, "crop", SF3)


def create_noise_image(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize("size", [(224, 384), (1080, 1920), (301, 203), (96, 163), (96, 160)])
def test_crop_matches_diffsynths_loader(size):
    expected = np.asarray(ImageCropAndResize(96, 160)(Image.fromarray(create_noise_image(*size))), int)
    frames = torch.from_numpy(create_noise_image(*size))[None]
    actual = fit_frames(frames, 96, 160, "crop")[0].numpy()
    assert np.abs(actual - expected).max() <= 1


def test_pad_and_stretch_keep_the_entire_image():
    image = torch.from_numpy(create_noise_image(32, 32))[None]
    padded = fit_frames(image, 32, 96, "pad")
    assert torch.equal(padded[:, :, 32:64], image) and padded.sum() == image.sum()
    expected = np.asarray(Image.fromarray(create_noise_image(32, 32)).resize((96, 64), Image.Resampling.BILINEAR), int)
    assert np.abs(fit_frames(image, 64, 96, "stretch")[0].numpy() - expected).max() <= 1


def test_an_image_is_read_upright_in_rgb(tmp_path):
    image = make_numbered_frame(1234, size=(32, 64))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # displayed rotated clockwise
    Image.fromarray(np.rot90(image)).convert("RGBA").save(tmp_path / "rotated.png", exif=exif)
    Image.fromarray(image[..., 0].astype(np.uint16) * 128).save(tmp_path / "16-bit.png")
    assert np.array_equal(read_image(tmp_path / "rotated.png", SPEC), image[None])
    assert np.array_equal(read_image(tmp_path / "16-bit.png", SPEC), image[None] // 2)
    (tmp_path / "text.png").write_text("not an image")
    with pytest.raises(UserError, match=r"text\.png cannot be read"):
        read_image(tmp_path / "text.png", SPEC)


def test_every_button_highlights_its_own_region_on_a_small_frame():
    names = [*SF3.buttons, "MOVE_FORWARD"]
    frames = np.zeros((13, 128, 192, 3), np.uint8)
    overlay = draw_actions(frames, np.eye(13, 12), ActionSpace(names))
    is_highlighted = (overlay == PRESSED_COLORS["background"][:3]).all(3)
    assert (
        (is_highlighted[:12].sum((1, 2)) > 40).all()
        and not is_highlighted[12].any()
        and is_highlighted.sum(0).max() == 1
    )
    assert not is_highlighted[:, :96].any() and not frames.any()


@pytest.mark.parametrize("size", [(32, 48), (33, 47)])
def test_a_written_video_keeps_its_rate_and_colours(tmp_path, size):
    write_video(tmp_path / "x.mp4", (np.full((*size, 3), [200, 60, 30], np.uint8) for _ in range(7)), 30000 / 1001)
    with av.open(tmp_path / "x.mp4") as container:
        frames = list(container.decode())
        assert str(container.streams.video[0].average_rate) == "30000/1001"
    assert (len(frames), frames[0].colorspace, frames[0].color_range) == (7, 1, 1)
    assert np.abs(frames[6].to_ndarray(format="rgb24").astype(int) - [200, 60, 30]).max() <= 3
    assert [path.name for path in tmp_path.iterdir()] == ["x.mp4"]


@pytest.mark.parametrize("names", ["↑↓", "△○", "ÄÖ", "上下"])
def test_buttons_of_any_alphabet_have_distinct_labels(names):
    overlay = draw_actions(np.zeros((1, 128, 192, 3), np.uint8), np.zeros((1, 2)), ActionSpace(names))[0]
    drawn_columns = [column.tobytes() for column in overlay.transpose(1, 0, 2) if column.any()]
    assert drawn_columns[: len(drawn_columns) // 2] != drawn_columns[len(drawn_columns) // 2 :]


def write_transparent_image(path, mode, hidden_value):
    """Write an image whose left half is opaque grey 100, and whose right half hides `hidden_value` under alpha 0."""
    grey = np.full((32, 64), 100, np.uint8)
    grey[:, 32:] = hidden_value
    if mode == "I;16":
        Image.fromarray(grey.astype(np.uint16) * 257).save(path, transparency=hidden_value * 257)
        return
    image = Image.fromarray(grey).convert(mode)
    if mode in ("RGBA", "LA"):
        image.putalpha(Image.fromarray(np.where(grey == 100, 255, 0).astype(np.uint8)))
        image.save(path)
    else:
        image.save(path, transparency=(hidden_value,) * 3 if mode == "RGB" else hidden_value)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "RGB", "I;16"])
def test_a_transparent_image_is_composited_on_black(tmp_path, mode):
    write_transparent_image(tmp_path / "frame.png", mode, hidden_value=200)
    pixels = read_image(tmp_path / "frame.png", SPEC)[0]
    assert (pixels[:, :32] == 100).all()
    assert (pixels[:, 32:] == 0).all()


def test_partial_alpha_is_composited_as_pillow_composites_it():
    rgba = np.random.default_rng(0).integers(256, size=(32, 64, 4), dtype=np.uint8)
    black = Image.new("RGBA", (64, 32), "black")
    expected = np.asarray(Image.alpha_composite(black, Image.fromarray(rgba)))[..., :3]
    assert np.array_equal(composite_on_black(rgba), expected)


@pytest.mark.parametrize("maximum", [255, 1023, 65535])
def test_a_pgm_of_any_depth_keeps_its_grey(tmp_path, maximum):
    samples = np.full((32, 64), round(100 / 255 * maximum), "u1" if maximum == 255 else ">u2")
    (tmp_path / "frame.pgm").write_bytes(f"P5 64 32 {maximum}\n".encode() + samples.tobytes())
    assert (read_image(tmp_path / "frame.pgm", SPEC) == 100).all()


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_image_of_unknown_range_is_rejected(tmp_path, dtype):
    Image.fromarray(np.ones((32, 64), dtype)).save(tmp_path / "frame.tiff")
    with pytest.raises(UserError, match="range is unknown"):
        read_image(tmp_path / "frame.tiff", SPEC)


def test_concurrent_writers_of_one_video_each_publish_their_own_frames(tmp_path):
    path = tmp_path / "sample.mp4"

    def read_grey_levels():
        with av.open(path) as container:
            return [round(frame.to_ndarray(format="rgb24").mean() / 50) * 50 for frame in container.decode()]

    with open_video_writer(path, 20) as write_first:
        write_first(np.full((90, 32, 32, 3), 50, np.uint8))
        write_video(path, np.full((3, 32, 32, 3), 200, np.uint8), 20)
        assert read_grey_levels() == [200] * 3
    assert read_grey_levels() == [50] * 90
    assert list(tmp_path.iterdir()) == [path]
