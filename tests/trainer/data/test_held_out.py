"""Runs on one cache are validated on the same clips, and never on one that their weights were trained on."""

import csv
import shutil
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from recordings import BUTTONS, draw_random_buttons, remux_video, write_numbered_video, write_rows, write_table
from runs import (
    CONSTANT,
    SMALL_TOKENIZER,
    World,
    build_cache,
    create_test_job,
    expect_failure,
    read_log_lines,
    read_validation_indices,
)

from cache import open_cache
from cache.builder import cli as build_cli
from stateplay_models.errors import UserError
from trainer import cli
from trainer.data.training_clips import TrainingClips

BUILD_FLAGS = {"buttons": ",".join(BUTTONS), "width": 32}
TRANSITIONS_PER_CLIP = 8


def write_numbered_recordings(directory, recording_ids, frame_count=25):
    for recording_id in recording_ids:
        write_numbered_video(directory / f"{recording_id}.mkv", frame_count, tag=recording_id)
        write_table(directory / f"{recording_id}.csv", draw_random_buttons(frame_count, recording_id))
    return directory


def build_recordings(video_directory, cache_directory, recording_ids, **flags):
    """Add these recordings to `video_directory`, and build all that it holds."""
    write_numbered_recordings(video_directory, recording_ids)
    return build_cache(video_directory, cache_directory, "tiny", **BUILD_FLAGS | flags)


def train_tokenizer(world, run_directory, **flags):
    world.tokenizer = world.train("stage1", run_directory, max_train_steps=1, **flags) / "transition_tokenizer.pt"
    return run_directory


def test_the_serialized_keys_of_training_clips_are_pinned():
    serialized = {"contents": "a b", "videos": "c:0.4 d:2.0", "estimated": True}
    clips = TrainingClips(frozenset("ab"), {"c": 0.4, "d": 2.0}, True)
    assert clips.to_json() == serialized
    assert TrainingClips.from_json(serialized) == clips
    assert TrainingClips.from_json({"contents": "", "videos": ""}) == TrainingClips()


def test_a_runs_own_fraction_is_reported_and_later_runs_agree_with_each_other(world, tmp_path, capsys):
    local_world = World(world.cache)
    assert len(read_validation_indices(train_tokenizer(local_world, tmp_path / "stage1", val_fraction=0.25))) == 3
    assert "cannot be compared" in capsys.readouterr().out

    runs = [local_world.train(mode, tmp_path / mode, max_train_steps=1) for mode in ("stage2", "baseline")]
    assert "cannot be compared" not in capsys.readouterr().out
    (clip,) = [record for record in open_cache(world.cache).records if record.split == "held_out"]
    for run in runs:
        with (run / "held_out.csv").open(newline="") as file:
            assert [*csv.DictReader(file)] == [{"clip": f"{clip.source}@0", "source": clip.source, "start_frame": "0"}]


def test_no_clip_is_validated_that_an_ancestor_trained_on(world, tmp_path, capsys):
    def train_and_get_validation_clips(mode, run_name, **flags):
        run = world.train(mode, tmp_path / run_name, max_train_steps=1, **flags)
        has_validation_metrics = any(name.startswith("val_") for name in read_log_lines(run)[-1])
        assert has_validation_metrics == bool(read_validation_indices(run))
        return read_validation_indices(run)

    assert train_and_get_validation_clips("stage2", "clean")
    train_and_get_validation_clips("stage1", "all", val_fraction=0)
    tokenizer = shutil.copy(tmp_path / "all" / "transition_tokenizer.pt", tmp_path)  # without its JSON file
    child_flags = {"tokenizer": tokenizer, "cache": world.cache, **SMALL_TOKENIZER}
    assert not train_and_get_validation_clips("stage2", "child", **child_flags)
    assert "1 of them are not scored" in capsys.readouterr().out

    child = shutil.move(tmp_path / "child" / "step-1.safetensors", tmp_path / "child.safetensors")
    assert not train_and_get_validation_clips("action_head", "head", checkpoint=child)
    assert not train_and_get_validation_clips("baseline", "grandchild", resume_from_ckpt=child)

    child.unlink()
    resumed = world.train("baseline", tmp_path / "grandchild", max_train_steps=2)
    assert not train_and_get_validation_clips("baseline", "last", resume_from_ckpt=resumed / "step-2.safetensors")


class Generation(NamedTuple):
    """A rebuild of the cache, followed by a Stage 1 run that starts from the previous one's tokenizer."""

    recording_ids: set[int]
    is_remuxed: bool
    build_flags: tuple[str, ...]
    val_fraction: float | None


GENERATIONS = st.builds(
    Generation,
    st.sets(st.integers(0, 6), min_size=1),
    st.booleans(),
    st.sampled_from([(), (), ("--resplit",), ("--resplit", "--stride", "4")]),
    st.sampled_from([None, None, 0, 0.5]),
)


def rebuild_cache(cache_directory, original_directory, generation, keeps_original_container):
    video_directory = cache_directory.with_name("videos")
    shutil.rmtree(video_directory, ignore_errors=True)
    video_directory.mkdir()
    for path in original_directory.iterdir():
        if int(path.stem) in generation.recording_ids:
            shutil.copy(path, video_directory)
    if generation.is_remuxed:
        for video in list(video_directory.glob("*.mkv")):
            remux_video(video, video.with_suffix(".mp4"), keep=keeps_original_container)

    flags = ["--videos", str(video_directory), "--cache", str(cache_directory), "--prune", "--buttons", "LEFT"]
    flags += ["--backbone", "tiny", "--height", "32", "--width", "32", "--num_frames", "9", "--val_fraction", "0.3"]
    build_cli.main([*flags, *generation.build_flags])


def collect_transitions(cache, clip_indices):
    """Return the recording's name and the first frame of each transition in these clips."""
    transitions = set()
    for clip_index in clip_indices:
        record = cache.records[clip_index]
        recording_name = record.source.rpartition(".")[0]
        transitions.update((recording_name, record.start_frame + offset) for offset in range(TRANSITIONS_PER_CLIP))
    return transitions


@settings(
    max_examples=8,
    derandomize=True,
    phases=[Phase.generate],  # shrinking takes minutes
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(GENERATIONS, min_size=2, max_size=4))
def test_after_any_builds_and_warm_starts_no_validated_transition_was_trained_on(tmp_path_factory, generations):
    directory = tmp_path_factory.mktemp("generations")
    cache_directory = directory / "cache"
    original_directory = write_numbered_recordings(directory / "originals", range(7))
    trained_transitions = set()
    tokenizer = None
    first_generation = Generation({0, 1, 2}, is_remuxed=False, build_flags=(), val_fraction=None)
    for index, generation in enumerate([first_generation, *generations]):
        rebuild_cache(cache_directory, original_directory, generation, keeps_original_container=index % 2 == 1)
        run_directory = directory / str(index)
        flags = {"tokenizer": tokenizer, "val_fraction": generation.val_fraction, "max_train_steps": 1}
        command = World(cache_directory).command("stage1", run_directory, **flags)
        split_names, _ = open_cache(cache_directory).compute_splits(generation.val_fraction)
        if "train" not in split_names:
            with pytest.raises(UserError, match="is held out"):
                create_test_job(command)
            continue

        job = create_test_job(command)
        trained_transitions |= collect_transitions(job.clips, job.split.train)
        assert not collect_transitions(job.clips, job.split.validation) & trained_transitions
        cli.main(command)
        tokenizer = run_directory / "transition_tokenizer.pt"


def test_three_recordings_grow_to_four_between_the_stages(tmp_path):
    world = World(build_recordings(tmp_path / "videos", tmp_path / "cache", range(3)))
    stage1_clips = read_validation_indices(train_tokenizer(world, tmp_path / "stage1"))
    build_recordings(tmp_path / "videos", world.cache, [3])
    assert (
        read_validation_indices(world.train("stage2", tmp_path / "stage2", max_train_steps=1))
        == stage1_clips
        == [2, 5, 8]
    )


def test_held_out_csv_names_the_same_clips_after_a_recording_is_added_before_them(tmp_path):
    def get_held_out_keys():
        records = open_cache(world.cache).records
        return [records[index].key for index in read_validation_indices(run)]

    world = World(build_recordings(tmp_path / "videos", tmp_path / "cache", [1, 2, 3]))
    run = train_tokenizer(world, tmp_path / "stage1")
    expected_keys = get_held_out_keys()
    build_recordings(tmp_path / "videos", world.cache, [0])
    assert get_held_out_keys() == expected_keys != []


def test_weights_decide_how_often_a_clip_is_drawn_and_a_run_keeps_its_own(tmp_path, capsys):
    def build_with_weights(*weights):
        rows = [[f"{recording_id}.mkv", weight] for recording_id, weight in enumerate(weights)]
        listing = write_rows(tmp_path / "videos" / "list.csv", ["video", "weight"], rows)
        return World(build_cache(listing, tmp_path / "cache", "tiny", width=32, val_fraction=0))

    write_numbered_recordings(tmp_path / "videos", range(3), frame_count=9)
    world = build_with_weights(0, 1, 3)
    order = create_test_job(world.command("stage1", tmp_path / "run")).data.order
    drawn_clips = [order.get_draw(position).clip_index for position in range(400)]
    assert 0 not in drawn_clips
    assert drawn_clips.count(2) == pytest.approx(300, abs=20)

    uninterrupted = world.train("stage1", tmp_path / "uninterrupted", max_train_steps=6, **CONSTANT)
    world.train("stage1", tmp_path / "run", **CONSTANT)
    resumed = build_with_weights(1, 9, 1).train("stage1", tmp_path / "run", max_train_steps=6, **CONSTANT)
    assert read_log_lines(resumed)[-1]["total_loss"] == read_log_lines(uninterrupted)[-1]["total_loss"]
    assert "keeps those that it started with" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("recording_ids", "flags", "difference"),
    [
        (range(4), {"fps": 10}, "frame rate is 10 fps, not 20 fps"),
        (range(4), {"fit": "pad"}, "fit is pad, not crop"),
        (range(4), {"buttons": "JUMP"}, "buttons is JUMP, not LEFT,RIGHT,JUMP"),
        (range(4, 8), {}, "none of the recordings"),
    ],
)
def test_another_cache_at_the_tokenizers_path_is_rejected_unless_it_is_named(
    tmp_path, capsys, recording_ids, flags, difference
):
    world = World(build_recordings(tmp_path / "old", tmp_path / "cache", range(4)))
    train_tokenizer(world, tmp_path / "stage1")
    shutil.rmtree(world.cache)
    build_recordings(tmp_path / "new", world.cache, recording_ids, **flags)
    assert difference in expect_failure(capsys, world.train, "stage2", tmp_path / "stage2")
    world.train("stage2", tmp_path / "stage2", cache=world.cache, max_train_steps=1)
    assert difference in capsys.readouterr().out
