"""Which cache settings a tokenizer, a world model and a policy depend on."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from recordings import write_recordings
from runs import World, build_cache

from cache import open_cache
from stateplay_models.configs import Axis
from stateplay_models.errors import UserError
from trainer.weights.metadata import read_metadata


def change_spec(world, spec_changes, game_changes):
    clips = open_cache(world.cache)
    spec = replace(clips.spec, game=replace(clips.spec.game, **game_changes), **spec_changes)
    return SimpleNamespace(spec=spec, location="other-cache", backbone_digests=clips.backbone_digests)


def test_a_tokenizer_accepts_its_cache_after_tables_were_added(tmp_path):
    recordings = write_recordings(tmp_path / "recordings", 3, 9, (32, 64))
    videos = tmp_path / "videos"
    shutil.copytree(recordings, videos, ignore=shutil.ignore_patterns("*.csv", "*.json"))
    world = World(build_cache(videos, tmp_path / "cache", "tiny"))
    world.tokenizer = world.train("stage1", tmp_path / "stage1", max_train_steps=1) / "transition_tokenizer.pt"
    shutil.copytree(recordings, videos, dirs_exist_ok=True)
    clips = open_cache(build_cache(videos, world.cache, "tiny"))

    metadata = read_metadata(world.tokenizer)
    assert metadata.spec.game.buttons != clips.spec.game.buttons
    metadata.check_cache(clips, str(world.tokenizer))
    world.train("stage2", tmp_path / "stage2", max_train_steps=1)


@pytest.mark.parametrize(
    ("spec_changes", "game_changes", "message"),
    [
        ({"action_offset": 2}, {}, "has --action_offset 2, but .* with 0"),
        ({"time_column": "seconds"}, {}, "has --time_column seconds"),
        ({}, {"stated_hold_window": 7}, "has --action_hold_window 7"),
        ({}, {"buttons": ("JUMP",)}, "has buttons"),
    ],
)
def test_only_models_that_read_actions_depend_on_label_settings(world, spec_changes, game_changes, message):
    clips = change_spec(world, spec_changes, game_changes)
    tokenizer = read_metadata(world.tokenizer)
    world_model = read_metadata(world.checkpoint)
    tokenizer.check_cache(clips, "transition_tokenizer.pt")
    world_model.check_cache(clips, "transition_tokenizer.pt")  # joint saves both with one description
    for metadata in (world_model, replace(tokenizer, tokenizer=None, head="diffusion")):
        with pytest.raises(UserError, match=message):
            metadata.check_cache(clips, "step-3.safetensors")


def test_a_policy_needs_its_axes_and_a_tokenizer_its_frame_size(world):
    tokenizer = read_metadata(world.tokenizer)
    spec_with_axis = change_spec(world, {}, {"axes": (Axis("dx", "delta"),)}).spec
    policy = replace(tokenizer, tokenizer=None, head="diffusion", spec=spec_with_axis)
    with pytest.raises(UserError, match="the axis dx:delta"):
        policy.check_cache(open_cache(world.cache), "step-3.safetensors")
    with pytest.raises(UserError, match="has width 96"):
        tokenizer.check_cache(change_spec(world, {"width": 96}, {}), "transition_tokenizer.pt")
