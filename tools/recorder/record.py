"""Recording a random player into a directory that build_cache reads with no further flags."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
lazy from webdataset import ShardWriter

from cache.game import Game, StateColumn
from cache.io.atomic import write_text
from cache.io.progress import create_progress_bar
from cache.recordings.sources import GAME_FILE
from cache.recordings.tabular import write_csv
from cache.video.write import write_video
from recorder.environments import GameEnv, open_game_env
from stateplay_models.errors import UserError

EPISODES_PER_SHARD = 100


class EpisodeSummary(NamedTuple):
    name: str  # the stem of its files
    frame_count: int
    state_min: np.ndarray  # [S]
    state_max: np.ndarray  # [S]


def record_gameplay(
    output: Path,
    env: str,
    episodes: int,
    max_frames: int,
    seed: int,
    resolution: str,
    shards: int | None,
    mouse_look: bool,
) -> None:
    """Write a video and a table for each episode to the directory `output`, and then game.json.

    With `shards`, the episodes are packed into at most that many tar files. 0 means `EPISODES_PER_SHARD` in each.
    """
    output = output.absolute()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"--output {output} is not an empty directory. Give a new one, so that nothing is overwritten.")
    game_title = re.sub(r"^.*[:/]|-.*$", "", env)  # ALE/Boxing-v5 gives Boxing
    prompt = f"{game_title} gameplay."

    summaries: list[EpisodeSummary] = []
    with open_game_env(env, resolution, mouse_look) as game_env, ExitStack() as stack:
        output.mkdir(parents=True, exist_ok=True)
        shard_writer = None if shards is None else stack.enter_context(_open_shard_writer(output, episodes, shards))
        game = Game(env, game_env.controls.buttons, prompt=prompt, stated_hold_window=1, axes=game_env.controls.axes)
        try:
            for index in create_progress_bar("Recording", range(episodes), unit="episode"):
                rng = np.random.default_rng([seed, index])
                summary = _record_episode(game_env, game, rng, max_frames, output / f"episode-{index:05d}.mp4")
                if shard_writer:
                    _move_to_shard(shard_writer, output, summary.name, prompt)
                summaries.append(summary)
        finally:  # after Ctrl-C, the finished episodes are a usable data set
            if summaries:
                _write_game_file(output, game, game_env.state_names, summaries)
            if summaries and not shard_writer:
                rows = [[f"{summary.name}.mp4", f"{summary.name}.csv", prompt] for summary in summaries]
                write_csv(output / "metadata.csv", ["video", "action", "prompt"], rows)
    frame_count = sum(summary.frame_count for summary in summaries)
    print(f"Recorded {len(summaries):,} episodes, {frame_count:,} frames at {game_env.fps:g} fps, in {output}.")


def _record_episode(
    game_env: GameEnv, game: Game, rng: np.random.Generator, max_frames: int, video_path: Path
) -> EpisodeSummary:
    rows: list[list[float]] = []
    write_video(video_path, _play_episode(game_env, rng, max_frames, rows), game_env.fps, generated=False)
    write_csv(video_path.with_suffix(".csv"), [*game.action_names, *game_env.state_names], rows)
    state = np.array(rows)[:, len(game.action_names) :]
    return EpisodeSummary(video_path.stem, len(rows), state.min(axis=0), state.max(axis=0))


def _play_episode(
    game_env: GameEnv, rng: np.random.Generator, max_frames: int, rows: list[list[float]]
) -> Iterator[np.ndarray]:
    """Yield an episode's frames. For each, append to `rows` the action taken after it and the state that it shows."""
    game_env.env.reset(seed=int(rng.integers(2**31)))
    remaining_hold_frames = 0
    is_done = False
    for _ in range(max_frames):
        observation = game_env.read_observation()
        if observation is None:
            return
        if remaining_hold_frames == 0:
            action, remaining_hold_frames = game_env.sample_action(rng)
        rows.append([*action.buttons, *action.axes, *observation.state])
        yield observation.frame
        if is_done:
            return
        _, _, terminated, truncated, _ = game_env.env.step(action.env_action)
        is_done = terminated or truncated
        remaining_hold_frames -= 1


def _open_shard_writer(directory: Path, episode_count: int, shard_count: int) -> ShardWriter:
    episodes_per_shard = math.ceil(episode_count / shard_count) if shard_count else EPISODES_PER_SHARD
    # The directory stays out of the pattern, where it could be parsed as a format string, a URL or a pipe.
    return ShardWriter(
        "shard-%06d.tar",
        maxcount=episodes_per_shard,
        maxsize=math.inf,
        verbose=0,
        opener=lambda name: (directory / name).open("wb", buffering=0),
        mtime=0,
    )


def _move_to_shard(shard_writer: ShardWriter, directory: Path, name: str, prompt: str) -> None:
    video_path = directory / f"{name}.mp4"
    table_path = directory / f"{name}.csv"
    shard_writer.write({"__key__": name, "mp4": video_path.read_bytes(), "csv": table_path.read_bytes(), "txt": prompt})
    video_path.unlink()
    table_path.unlink()


def _write_game_file(
    directory: Path, game: Game, state_names: tuple[str, ...], summaries: list[EpisodeSummary]
) -> None:
    """Write game.json. Each state column's range covers the recorded values and 0, and is at least 1 wide."""
    minima = np.min([summary.state_min for summary in summaries], axis=0, initial=0).tolist()
    maxima = np.max([summary.state_max for summary in summaries], axis=0, initial=0).tolist()
    columns = tuple(
        StateColumn(name, float(minimum), float(max(maximum, minimum + 1)))
        for name, minimum, maximum in zip(state_names, minima, maxima, strict=True)
    )
    write_text(directory / GAME_FILE, json.dumps(replace(game, state=columns).to_json(), indent=2) + "\n")
