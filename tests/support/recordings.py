"""Generated recordings whose frames show their own number, so that tests can check their alignment with the actions."""

import csv
import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

BUTTONS = ("LEFT", "RIGHT", "JUMP")
GAME = {
    "name": "numbers",
    "buttons": list(BUTTONS),
    "state": [{"name": "clock", "max": 4096}, {"name": "health", "max": 100}],
    "prompt": "A numbered game.",
}
SHADES = 16
EVENT_ORIGIN = 1_760_000_000.123  # the Unix time of an event log's second 0


def make_numbered_frame(number, tag=0, size=(32, 32)):
    """Return a 4 × 4 board of black and white cells: twelve bits of the frame's number, then four of the tag.

    Higher bits of the tag dim the white cells, so that up to 256 tags give different videos.
    """
    bits = ((number % 4096 + 4096 * (tag % 16)) >> np.arange(16)) & 1
    board = (bits.reshape(4, 4) * (255 - 4 * (tag // 16 % SHADES))).astype(np.uint8)
    height, width = size
    rows = np.arange(height) * 4 // height
    columns = np.arange(width) * 4 // width
    return np.repeat(board[rows][:, columns, None], 3, 2)


def read_frame_number(image):
    """Return the number on an image [H, W, 3] of any size."""
    height, width = image.shape[:2]
    cell_centers = 2 * np.arange(4) + 1  # in eighths of a side
    rows = cell_centers * height // 8
    columns = cell_centers * width // 8
    bits = np.asarray(image)[rows][:, columns].mean(2).flatten() > 100
    return int(bits[:12] @ (1 << np.arange(12)))


def write_frames(
    path,
    frames,
    fps=20,
    codec="libx264",
    pix_fmt="yuv420p",
    times=None,
    periods=None,
    options=None,
    prepare=None,
    format=None,
    container_options=None,
):
    """Encode RGB frames. `times` are seconds for a variable rate, and `periods` count frames at `fps`, to skip some.

    `prepare(container, stream)` may adjust either.
    """
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if options is None and codec == "libx264":
        # With its vector code, x264 does not always give the same packets for the same frames.
        options = {"preset": "veryfast", "threads": "1", "x264-params": "cpu-independent=1"}
    with av.open(str(path), "w", format=format, options=container_options or {}) as container:
        stream = container.add_stream(codec, Fraction(fps).limit_denominator(1001), options=options or {})
        stream.codec_context.pix_fmt = pix_fmt
        if times is not None:
            stream.codec_context.time_base = stream.time_base = Fraction(1, 1000)
        for number, pixels in enumerate(frames):
            frame = pixels if isinstance(pixels, av.VideoFrame) else av.VideoFrame.from_ndarray(pixels, "rgb24")
            if number == 0:
                stream.codec_context.height, stream.codec_context.width = frame.height, frame.width
                if prepare:
                    prepare(container, stream)
            if times is not None:
                frame.pts = round(times[number] * 1000)
            else:
                frame.pts = number if periods is None else int(periods[number])
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return Path(path)


def write_numbered_video(path, frames, tag=0, size=(32, 32), **encoding):
    return write_frames(path, (make_numbered_frame(number, tag, size) for number in range(frames)), **encoding)


def remux_video(source, target, keep=True):
    """Copy the packets into another container, as OBS and `ffmpeg -c copy` do."""
    with av.open(str(source)) as source_container, av.open(str(target), "w") as target_container:
        stream = target_container.add_stream_from_template(source_container.streams.video[0])
        for packet in source_container.demux(video=0):
            if packet.size:
                packet.stream = stream
                target_container.mux(packet)
    if not keep:
        Path(source).unlink()
    return Path(target)


def write_rows(path, header, rows):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return Path(path)


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_vpt_row(keys=(), buttons=(), new=(), dx=0, dy=0, hotbar=0):
    mouse = {"dx": dx, "dy": dy, "buttons": list(buttons), "newButtons": list(new)}
    return {"keyboard": {"keys": [f"key.keyboard.{key}" for key in keys]}, "mouse": mouse, "hotbar": hotbar}


def write_events(path, events):
    """Write an event log of (seconds, event type, arguments)."""
    rows = [[f"{EVENT_ORIGIN + time:.6f}", kind, json.dumps(arguments)] for time, kind, arguments in events]
    return write_rows(path, ["timestamp", "event_type", "event_args"], rows)


def list_starts(clips):
    return [record.start_frame for record in clips.records]


def draw_random_buttons(frames, seed):
    return np.random.default_rng(seed).integers(2, size=(frames, len(BUTTONS)))


def write_table(path, buttons, state=True):
    """Write a table whose `clock` column is the row's number."""
    header = [*BUTTONS, *(["clock", "health"] if state else [])]
    rows = [[*held, row, 100 - row % 101][: len(header)] for row, held in enumerate(np.asarray(buttons).tolist())]
    return write_rows(path, header, rows)


def write_recordings(directory, count, frames, size=(32, 32), state=True, prompts=None, seed=0):
    """Write a directory of videos at 20 fps with tables, metadata.csv and game.json. `prompts` are used in turn."""
    directory = Path(directory)
    rows = []
    for number in range(count):
        name = f"recording-{number:03d}"
        write_numbered_video(directory / f"{name}.mp4", frames, tag=number + 37 * seed, size=size)
        write_table(directory / f"{name}.csv", draw_random_buttons(frames, [seed, number]), state)
        rows.append([f"{name}.mp4", f"{name}.csv", prompts[number % len(prompts)] if prompts else ""])
    write_rows(directory / "metadata.csv", ["video", "action", "prompt"], rows)
    (directory / "game.json").write_text(json.dumps(GAME), encoding="utf-8")
    return directory


def write_paint_game(directory, count=24):
    """Write a game in which, every four frames, the screen takes the color of the button that was held, or grey."""
    rng = np.random.default_rng(0)
    for number in range(count):
        held = np.eye(4, 3, dtype=int)[rng.integers(4, size=8)].repeat(4, 0)
        colors = np.vstack([np.zeros(3), held]) * 180 + 30 + number
        write_frames(directory / f"{number}.mp4", [np.full((32, 32, 3), color, np.uint8) for color in colors])
        write_table(directory / f"{number}.csv", held, state=False)
    (directory / "game.json").write_text(json.dumps(GAME | {"action_hold_window": 1}))
    return directory
