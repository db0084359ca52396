"""Which files `sample` replaces, and how it names them."""

import shutil

import pytest
from recordings import draw_random_buttons, write_numbered_video, write_table
from runs import build_cache, expect_failure, format_arguments, run_sample

from cache import open_cache
from trainer import cli
from trainer.inference.sample_files import format_clip_labels


@pytest.fixture(scope="module", params=[".actions.csv", ".state.csv"])
def table_writer(request, world, tmp_path_factory):
    """The suffix of a table, and the flags with which `sample` writes it."""
    run_directory = tmp_path_factory.mktemp("run")
    if request.param == ".state.csv":
        flags = {"checkpoint": world.train("baseline", run_directory) / "step-3.safetensors"}
    else:
        policy = world.train("action_head", run_directory) / "step-3.safetensors"
        flags = {"checkpoint": world.checkpoint, "policy": policy}
    return request.param, flags | {"clip": 0, "num_inference_steps": 1}


def test_a_new_sample_replaces_or_deletes_the_earlier_samples_table(world, table_writer, tmp_path):
    suffix, flags = table_writer
    video = tmp_path / "video.mp4"
    run_sample(**flags, frames=5, output=video)
    first_size = video.with_suffix(suffix).stat().st_size
    run_sample(**flags, output=video)
    assert video.with_suffix(suffix).stat().st_size > first_size
    run_sample(checkpoint=world.checkpoint, clip=0, output=video)
    assert list(tmp_path.iterdir()) == [video]


def test_a_table_that_the_user_wrote_or_edited_is_kept(world, table_writer, tmp_path, capsys):
    suffix, flags = table_writer
    video = tmp_path / "video.mp4"
    table = video.with_suffix(suffix)
    run_sample(**flags, output=video)
    edited_content = "".join(table.read_text().splitlines(keepends=True)[:-1])
    table.write_text(edited_content)
    assert f"{table} exists" in expect_failure(capsys, run_sample, **flags, output=video)
    assert f"{table} exists" in expect_failure(capsys, run_sample, checkpoint=world.checkpoint, clip=0, output=video)
    assert table.read_text() == edited_content

    unrelated_content = write_table(table, draw_random_buttons(9, 0)).read_bytes()
    assert f"{table} exists" in expect_failure(capsys, run_sample, **flags, output=video)
    run_sample(checkpoint=world.checkpoint, clip=0, output=video)
    assert table.read_bytes() == unrelated_content


def test_a_replay_over_its_own_video_keeps_its_input_table(world, tmp_path):
    policy = world.train("action_head", tmp_path / "head") / "step-3.safetensors"
    flags = {"checkpoint": world.checkpoint, "clip": "recording-003.mp4@0", "output": tmp_path / "video.mp4"}
    table = tmp_path / "video.actions.csv"
    run_sample(**flags, policy=policy)
    run_sample(**flags, actions=table)
    assert table.exists()
    run_sample(**flags)
    assert not table.exists()


def test_a_repeated_clip_flag_adds_clips(world, tmp_path):
    flags = format_arguments(checkpoint=world.checkpoint, num_inference_steps=1, output=tmp_path / "v.mp4")
    cli.main(["sample", *flags, "--clip", "0,1", "--clip", "recording-001.mp4@0,recording-002.mp4@0"])
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"v-recording-00{index}@0.mp4" for index in range(3)]


def test_recordings_with_one_stem_get_distinct_labels(tmp_path):
    video = write_numbered_video(tmp_path / "videos/a/match.mp4", 9)
    write_numbered_video(tmp_path / "videos/b/Match.mp4", 9, tag=1)
    shutil.copy(video, tmp_path / "videos/b/other.mp4")
    labels = format_clip_labels(open_cache(build_cache(tmp_path / "videos", tmp_path / "cache", "tiny")), [0, 1, 2])
    assert labels[0].casefold() != labels[1].casefold()
    assert labels[2] == "other@0"
