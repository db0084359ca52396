"""The `sample` command: videos of any length from a checkpoint, first frames and actions."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import batched, product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from cache.clip_names import resolve_clips
from cache.io.output_files import create_staging_directory
from cache.io.progress import create_progress_bar
from cache.recordings.alignment import ClipTable
from cache.recordings.clip_tables import read_clip_table, write_clip_table
from cache.recordings.tabular import write_csv
from cache.spec import ClipSpec
from cache.video.drawing import draw_actions
from cache.video.frames import read_image
from cache.video.write import open_video_writer
from stateplay_models.configs import FRAMES_PER_LATENT_FRAME
from stateplay_models.errors import UserError
from trainer.data.video_batches import require_state
from trainer.inference.baseline_state import get_baseline_row_count, get_first_state_label
from trainer.inference.policy_player import PolicyPlayer
from trainer.inference.rollout import Start, choose_batch_size
from trainer.inference.sample_files import ACTIONS_SUFFIX, FRAME_COLUMN, STATE_SUFFIX, SampleFiles, format_clip_labels
from trainer.inference.settings import SampleSettings
from trainer.inference.starts import CachedStarts, open_cached_starts
from trainer.inference.world_model import WorldModel, load_world_model
from trainer.weights.build import read_world_model_metadata
from trainer.weights.policy import load_policy


@dataclass(frozen=True)
class VideoRequest:
    clip: int | None  # an index into the cache; None starts from --image
    seed: int
    files: SampleFiles


class RenderedBatch(NamedTuple):
    actions: Tensor  # [B, frame_count, N]
    states: Tensor | None  # a baseline's state [B, n, S] at frames 4, 8 and so on


class SampleInputs:
    """The inputs that the flags name. They are read and validated before the model is loaded."""

    def __init__(self, settings: SampleSettings) -> None:
        self.settings = settings
        checkpoint = Path(settings.checkpoint)
        self.metadata = read_world_model_metadata(checkpoint)
        self.cached_starts: CachedStarts | None = None
        self.clip_indices: list[int] = []
        if settings.clip:
            self.cached_starts = open_cached_starts(self.metadata, settings.checkpoint, settings.cache)
            self.clip_indices = resolve_clips(self.cached_starts.clips, settings.clip)
        self.requests = self._plan_videos()
        for request in self.requests:
            request.files.validate()

        self.image = read_image(Path(settings.image), self.metadata.spec)[0] if settings.image else None
        self.policy = load_policy(Path(settings.policy), checkpoint) if settings.policy else None
        self.table = _read_action_table(settings, self.metadata.spec)
        self.frame_count = _choose_frame_count(settings, self.table, self.metadata.spec)
        self.table_state = get_first_state_label(self.table, self.metadata) if self.table else None
        if self.metadata.is_baseline and self.table_state is None:
            self._require_state_in_clips()
        self.actions_by_clip = {} if self.policy else self._read_actions()

    def create_start(self, request: VideoRequest, world: WorldModel) -> Start:
        if self.cached_starts and request.clip is not None:
            prompts = world.get_prompt_embeddings(self.cached_starts.clips.records[request.clip].prompt)
            start = self.cached_starts.read_start(request.clip, prompts, request.seed, self.table_state)
        else:
            assert self.image is not None
            start = world.create_start(self.image, request.seed, self.table_state)
        if self.table:
            start = replace(start, table_rows=get_baseline_row_count(self.table, world.spec))
        return start

    def read_frame_zero_state(self, request: VideoRequest) -> Tensor:
        """Return a baseline's state [S] at frame 0. Its first label can describe a later frame."""
        if self.table and self.table.state is not None:
            return torch.from_numpy(self.table.state[0])
        assert self.cached_starts and request.clip is not None
        return self.cached_starts.clips.read_state(request.clip)[0]

    def _plan_videos(self) -> list[VideoRequest]:
        """Return a request for each clip and seed. The file names include whichever of the two varies."""
        settings = self.settings
        output = Path(settings.output)
        input_names = (settings.checkpoint, settings.image, settings.actions, settings.policy)
        input_paths = [Path(name) for name in input_names if name]
        table_suffixes = []
        if settings.policy:
            table_suffixes.append(ACTIONS_SUFFIX)
        if self.metadata.is_baseline:
            table_suffixes.append(STATE_SUFFIX)
        clip_labels = format_clip_labels(self.cached_starts.clips, self.clip_indices) if self.cached_starts else {}

        requests = []
        clips: Sequence[int | None] = self.clip_indices or [None]
        for clip, seed in product(clips, settings.seed):
            stem = output.stem
            if clip is not None and len(clips) > 1:
                stem += f"-{clip_labels[clip]}"
            if len(settings.seed) > 1:
                stem += f"-seed{seed}"
            requests.append(VideoRequest(clip, seed, SampleFiles(output.with_stem(stem), table_suffixes, input_paths)))
        return requests

    def _require_state_in_clips(self) -> None:
        if self.cached_starts is None:
            columns = ", ".join(self.metadata.spec.game.state_columns)
            raise UserError(f"A baseline needs its first state: add {columns} to {self.settings.actions}.")
        require_state(self.cached_starts.clips, self.clip_indices)

    def _read_actions(self) -> dict[int | None, Tensor]:
        """Return the actions [frame_count, N] for each request's clip, from the table or else from the cache."""
        if self.table:
            actions = torch.from_numpy(self.table.actions[: self.frame_count])
            return {request.clip: actions for request in self.requests}
        assert self.cached_starts
        return {clip: self.cached_starts.read_actions(clip, self.frame_count) for clip in self.clip_indices}


def sample(settings: SampleSettings) -> None:
    inputs = SampleInputs(settings)
    clips = inputs.cached_starts.clips if inputs.cached_starts else None
    with create_staging_directory(Path(settings.output).parent) as staging_directory:
        world = load_world_model(settings, clips, inputs.clip_indices)
        seconds = inputs.frame_count / world.fps
        print(f"Length:   {inputs.frame_count:,} frames, {seconds:,.1f} s at {world.fps:.4g} fps")
        batch_size = settings.batch_size or choose_batch_size(world.spec, world.has_text_encoder)
        for requests in batched(inputs.requests, batch_size, strict=False):
            _sample_batch(world, inputs, requests, staging_directory)


def _sample_batch(
    world: WorldModel, inputs: SampleInputs, requests: Sequence[VideoRequest], staging_directory: Path
) -> None:
    """Write each request's video and tables in `staging_directory`, then move them to their final paths."""
    staged_paths = [staging_directory / request.files.video.name for request in requests]
    rendered = _render_videos(world, inputs, requests, staged_paths)
    for index, (request, staged_path) in enumerate(zip(requests, staged_paths, strict=True)):
        if inputs.policy:
            write_clip_table(staged_path.with_suffix(ACTIONS_SUFFIX), rendered.actions[index].numpy(), world.spec)
        if rendered.states is not None:
            states = torch.cat([inputs.read_frame_zero_state(request)[None], rendered.states[index]])
            _write_state_table(staged_path.with_suffix(STATE_SUFFIX), states, world.spec)
        request.files.publish(staging_directory)
        print("Wrote " + " and ".join(map(str, [request.files.video, *request.files.tables])))


def _render_videos(
    world: WorldModel, inputs: SampleInputs, requests: Sequence[VideoRequest], paths: Sequence[Path]
) -> RenderedBatch:
    """Generate a batch and encode it to `paths`, one chunk at a time, so that no video is held in memory."""
    rollout = world.create_rollout([inputs.create_start(request, world) for request in requests])
    space = world.spec.game.actions
    last_frame_index = inputs.frame_count - 1
    player = None
    if inputs.policy:
        player = PolicyPlayer(inputs.policy, [request.seed for request in requests])
        actions = torch.empty(len(requests), inputs.frame_count, space.size)
    else:
        actions = torch.stack([inputs.actions_by_clip[request.clip] for request in requests])

    states: list[Tensor] = []
    with ExitStack() as stack:
        writers = [stack.enter_context(open_video_writer(path, world.fps)) for path in paths]
        progress = stack.enter_context(create_progress_bar("Sampling", total=inputs.frame_count, unit="frame"))

        def write_frames(batch_frames: Tensor, first_row: int) -> None:
            frame_count = batch_frames.shape[1]
            batch_actions = actions[:, first_row : first_row + frame_count]
            for write, frames, rows in zip(writers, batch_frames.numpy(), batch_actions.numpy(), strict=True):
                write(draw_actions(frames, rows, space) if inputs.settings.draw_buttons else frames)
            progress.update(frame_count)

        # A frame is drawn with the action that follows it, so each chunk's last frame is written with the next chunk.
        pending_frames = rollout.first_frames
        for first_row in range(0, last_frame_index, rollout.config.chunk_rows):
            end_row = min(first_row + rollout.config.chunk_rows, last_frame_index)
            if player:
                actions[:, first_row:end_row] = player.choose_actions(rollout)[:, : end_row - first_row]
                actions[:, end_row] = actions[:, end_row - 1]
            chunk = rollout.step(actions[:, first_row:end_row])
            write_frames(torch.cat([pending_frames, chunk.frames[:, :-1]], 1), first_row)
            pending_frames = chunk.frames[:, -1:]
            if chunk.state is not None:
                states.append(chunk.state.cpu())
        write_frames(pending_frames, last_frame_index)

    if not states:
        return RenderedBatch(actions, None)
    return RenderedBatch(actions, torch.cat(states, 1)[:, : last_frame_index // FRAMES_PER_LATENT_FRAME])


def _read_action_table(settings: SampleSettings, spec: ClipSpec) -> ClipTable | None:
    if not settings.actions:
        return None
    min_frame_count = settings.frames or 0
    path = Path(settings.actions)
    return read_clip_table(path, spec, settings.action_hold_window, settings.actions_fps, min_frame_count)


def _choose_frame_count(settings: SampleSettings, table: ClipTable | None, spec: ClipSpec) -> int:
    """Return --frames, or else the length of the table, or else that of one clip."""
    if table is None:
        return settings.frames or spec.num_frames
    max_frame_count = len(table.buttons)
    if settings.frames:
        if settings.frames > max_frame_count:
            raise UserError(
                f"{settings.actions} has actions for {max_frame_count:,} frames, "
                f"not the {settings.frames:,} of --frames."
            )
        return settings.frames
    # A clip has 1 + 4k frames. In a table of as many rows, the last row leads out of the video and adds no frame.
    row_count = max_frame_count - 1
    has_row_for_last_frame = row_count > 1 and row_count % FRAMES_PER_LATENT_FRAME == 1
    return row_count if has_row_for_last_frame else max_frame_count


def _write_state_table(path: Path, states: Tensor, spec: ClipSpec) -> None:
    """Write `states` [n, S], which are at frames 0, 4, 8 and so on, in the game's units."""
    values = spec.game.denormalize_state(states.numpy()).round(4)
    rows = ([index * FRAMES_PER_LATENT_FRAME, *row] for index, row in enumerate(values.tolist()))
    write_csv(path, [FRAME_COLUMN, *spec.game.state_columns], rows)
