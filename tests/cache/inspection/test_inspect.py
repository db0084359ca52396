import json
import tarfile

import numpy as np
import pytest
from PIL import Image
from recordings import BUTTONS, draw_random_buttons, read_frame_number, write_numbered_video, write_table

from cache.inspection import cli as inspect_cli
from cache.video.drawing import PRESSED_COLORS


def run_inspect(build, capsys, *flags):
    inspect_cli.main(["--cache", str(build.path), *map(str, flags)])
    return capsys.readouterr().out


def test_it_reports_clips_size_button_frequencies_and_what_was_skipped(build, recordings, capsys):
    (recordings / "recording-002.mp4").write_bytes(b"")
    build(recordings, "--skip_bad")
    summary = json.loads(run_inspect(build, capsys, "--json"))
    buttons = np.vstack(
        [draw_random_buttons(17, [0, number])[start : start + 9] for number in (0, 1) for start in (0, 8)]
    )
    assert summary["button_frequencies"] == pytest.approx(dict(zip(BUTTONS, buttons.mean(0), strict=True)))
    assert (summary["clips"], summary["recordings"], summary["shapes"]["input_latents"]) == (4, 2, [48, 3, 2, 2])
    assert summary["bytes"] == sum(path.stat().st_size for path in build.path.rglob("c.*"))
    assert [(skipped["source"][-17:], skipped["cause"]) for skipped in summary["skipped"]] == [
        ("recording-002.mp4", "it is empty")
    ]
    text = run_inspect(build, capsys, "--verify")
    assert all(
        part in text for part in ("4 from 2", f"LEFT {buttons[:, 0].mean():.1%}", "mp4: it is empty", "Verified")
    )


def test_a_contact_sheet_shows_each_frame_with_its_buttons(build, video_directory, tmp_path, capsys):
    buttons = np.zeros((40, 3), int)
    buttons[23, 1] = 1
    with tarfile.open(tmp_path / "x.tar", "w") as archive:
        archive.add(write_numbered_video(video_directory / "x.mp4", 40, fps=40), "x.mp4")
        archive.add(write_table(video_directory / "x.csv", buttons), "x.csv")
    build(tmp_path / "x.tar", "--fps", 20, "--buttons", ",".join(BUTTONS))
    run_inspect(build, capsys, "--clip", "x.mp4@8", "--contact_sheet", tmp_path / "sheet.png")
    image = np.asarray(Image.open(tmp_path / "sheet.png"))
    cells = [image[-256:, 258 * column :][:, :256] for column in range(9)]
    assert [read_frame_number(cell) for cell in cells] == list(range(16, 34, 2))
    assert [(cell == PRESSED_COLORS["background"][:3]).all(2).any() for cell in cells] == [
        column == 3 for column in range(9)
    ]
    (tmp_path / "x.tar").unlink()
    with pytest.raises(SystemExit):
        run_inspect(build, capsys, "--contact_sheet", tmp_path / "sheet.png")
    assert "needs the clip's video" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_a_contact_sheet_replaces_only_a_generated_image(build, recordings, tmp_path, capsys, suffix):
    build(recordings)
    path = tmp_path / f"sheet{suffix}"
    run_inspect(build, capsys, "--contact_sheet", path)
    first_content = path.read_bytes()
    run_inspect(build, capsys, "--clip", 1, "--contact_sheet", path)
    assert path.read_bytes() != first_content

    Image.new("RGB", (8, 8)).save(path)
    expected = path.read_bytes()
    with pytest.raises(SystemExit):
        run_inspect(build, capsys, "--contact_sheet", path)
    assert "Choose another --contact_sheet" in capsys.readouterr().err
    assert path.read_bytes() == expected
