"""The episode that is being played, and its recording."""

import io
import itertools
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cache.recordings.clip_tables import write_clip_table
from cache.runtime.flags import format_flag, get_flags
from cache.video.drawing import draw_actions
from cache.video.write import write_video
from stateplay_models.backbones.base import VideoDecoder
from stateplay_models.errors import UserError
from trainer.inference.policy_player import PolicyPlayer
from trainer.inference.rollout import Chunk, Start
from trainer.inference.sample_files import ACTIONS_SUFFIX, STATE_SUFFIX
from trainer.inference.settings import GenerationSettings
from trainer.inference.world_model import WorldModel
from trainer.weights.policy import Policy

JPEG_QUALITY = 90


class StartOption(NamedTuple):
    """A first frame that the player can choose."""

    start: Start
    sample_flags: list[str]  # the flags with which `sample` starts from the same frame


class PlayedChunk(NamedTuple):
    jpeg_frames: list[bytes]
    actions: Tensor  # [frames_per_step, N]


class SavedEpisode(NamedTuple):
    video: Path
    table: Path
    replay_command: str


class LatentRecording:
    """An episode's video, kept in a temporary file as latents, which are small and lossless."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._restarts_decoding: list[bool] = []  # for each chunk

    def clear_chunks(self) -> None:
        self._file.truncate(0)
        self._restarts_decoding.clear()

    def append_chunk(self, chunk: Chunk) -> None:
        self._file.seek(0, io.SEEK_END)
        if chunk.restart_latent is not None:
            np.save(self._file, chunk.restart_latent[0].cpu().numpy())
        np.save(self._file, chunk.latents[0].cpu().numpy())
        self._restarts_decoding.append(chunk.restart_latent is not None)

    def decode_frames(self, decoder: VideoDecoder) -> Iterator[np.ndarray]:
        """Yield each frame [H, W, 3], decoded exactly as the rollout decoded it."""
        self._file.seek(0)
        for chunk_index, restarts_decoding in enumerate(self._restarts_decoding):
            if restarts_decoding:
                decode = decoder.open_stream()
                first_frames = decode(self._read_latents())
                if chunk_index == 0:  # later, this frame repeats the last one of the previous chunk
                    yield from first_frames.numpy()
            yield from decode(self._read_latents()).numpy()

    def _read_latents(self) -> Tensor:
        return torch.from_numpy(np.load(self._file))


class Game:
    def __init__(self, world: WorldModel, start_options: list[StartOption], policy: Policy | None, seed: int) -> None:
        """Start an episode from the first option, with `seed`. Each restart takes the next seed."""
        self.world = world
        self.start_options = start_options
        self.policy = policy
        first_latents = [option.start.first_latent.float() for option in start_options]
        self.thumbnails = [_encode_jpeg(world.decoder.decode(latent)[0]) for latent in first_latents]
        self._seeds = itertools.count(seed)
        self._recording = LatentRecording()
        self.restart(0)

    @property
    def frame_count(self) -> int:
        return 1 + len(self._chunk_actions) * self.world.frames_per_step

    def restart(self, start_index: int) -> None:
        self.start_index = start_index
        self._seed = next(self._seeds)
        start = replace(self.start_options[start_index].start, seed=self._seed)
        self._rollout = self.world.create_rollout([start])
        self._policy_player = PolicyPlayer(self.policy, [self._seed]) if self.policy else None
        self._chunk_actions: list[Tensor] = []
        self._recording.clear_chunks()
        self.last_jpeg_frame = _encode_jpeg(self._rollout.first_frames[0, 0])

    def step(self, action: Tensor | None) -> PlayedChunk:
        """Apply `action` [N] for one chunk. With None, the policy chooses the actions."""
        if action is not None:
            actions = action.expand(1, self.world.frames_per_step, -1)
        elif self._policy_player:
            actions = self._policy_player.choose_actions(self._rollout)
        else:
            raise UserError("There is no policy to hand over to. Start play with --policy FILE.")
        chunk = self._rollout.step(actions)
        self._chunk_actions.append(actions[0])
        self._recording.append_chunk(chunk)
        jpeg_frames = [_encode_jpeg(frame) for frame in chunk.frames[0]]
        self.last_jpeg_frame = jpeg_frames[-1]
        return PlayedChunk(jpeg_frames, actions[0])

    def save_episode(self, output_directory: Path) -> SavedEpisode:
        """Write the video and the actions so far, under a name that is not in use."""
        if not self._chunk_actions:
            raise UserError("Nothing has been played yet.")
        spec = self.world.spec
        actions = torch.cat(self._chunk_actions).numpy()
        drawn_actions = np.concatenate([actions, actions[-1:]])  # the last frame is drawn with the last action
        pairs = zip(self._recording.decode_frames(self.world.decoder), drawn_actions, strict=True)
        frames = (draw_actions(frame[None], row[None], spec.game.actions)[0] for frame, row in pairs)
        video = _reserve_video_path(output_directory)
        table = video.with_suffix(ACTIONS_SUFFIX)
        try:
            write_clip_table(table, actions, spec)
            write_video(video, frames, spec.fps)
        except BaseException:
            table.unlink(missing_ok=True)
            video.unlink(missing_ok=True)
            raise
        return SavedEpisode(video, table, self._format_replay_command(table, _get_replay_path(video)))

    def _format_replay_command(self, table: Path, output: Path) -> str:
        """Return the `sample` command that generates the same video from `table`."""
        command = ["python", "-m", "trainer", "sample", *self.start_options[self.start_index].sample_flags]
        command += ["--actions", str(table), "--seed", str(self._seed)]
        for name, flag in get_flags(GenerationSettings).items():
            value = getattr(self.world.settings, name)
            if value != flag.default:
                command += [f"--{name}", format_flag(value)]
        return shlex.join([*command, "--output", str(output)])


def _reserve_video_path(output_directory: Path) -> Path:
    """Create an empty play-N.mp4, for the lowest N that no video, table or replay in `output_directory` uses.

    The creation is exclusive, so servers that share the directory never choose the same N.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    number = 0
    while True:
        number += 1
        video = output_directory / f"play-{number}.mp4"
        related_paths = [video.with_suffix(ACTIONS_SUFFIX), video.with_suffix(STATE_SUFFIX), _get_replay_path(video)]
        if any(path.exists(follow_symlinks=False) for path in related_paths):
            continue
        with suppress(FileExistsError):
            video.touch(exist_ok=False)
            return video


def _get_replay_path(video: Path) -> Path:
    return video.with_stem(f"{video.stem}-replay")


def _encode_jpeg(frame: Tensor) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame.numpy()).save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    return buffer.getvalue()
