"""Reading the inputs of a rollout from a cache: a clip's first frame, prompt, state, history and actions."""

from collections.abc import Collection, Iterable
from functools import cached_property

import torch
from torch import Tensor

from cache.clip_names import format_clip_name
from cache.format import LATENTS
from cache.reader import ClipDataset
from stateplay_models.errors import UserError
from trainer.data.batches import HistoryBatch, read_earlier_clips
from trainer.data.neighbours import Neighbours
from trainer.data.video_batches import read_clip_state, require_state
from trainer.inference.prompts import PromptEmbeddings, embed_prompts
from trainer.inference.rollout import Start
from trainer.weights.metadata import CheckpointMetadata


class CachedStarts:
    """Reads a cache's clips as the checkpoint of `metadata` needs them."""

    def __init__(
        self, clips: ClipDataset, metadata: CheckpointMetadata, candidates: Collection[int] | None = None
    ) -> None:
        """`candidates` are the clips that may serve as a history or a continuation.

        By default, a history comes from the clip's own split, and a continuation from the whole cache.
        """
        self.clips = clips
        self._metadata = metadata
        self._candidates = candidates
        self._neighbours_by_split: dict[str, Neighbours] = {}

    def read_start(
        self, clip: int, prompts: PromptEmbeddings | None = None, seed: int = 0, first_state: Tensor | None = None
    ) -> Start:
        """Return the `Start` at a clip's first frame. `prompts` and `first_state` override the clip's own."""
        if prompts is None:
            prompts = self._read_prompts(clip)
        if first_state is None:
            first_state = self.read_first_state(clip)
        return Start(
            first_latent=self.read_latents(clip)[:, :1].clone(),
            prompt=prompts.prompt,
            negative_prompt=prompts.negative_prompt,
            seed=seed,
            first_state=first_state,
            table_rows=self.clips.get_table_rows(clip),
            history=self._read_history(clip),
        )

    def read_latents(self, clip: int) -> Tensor:
        """Return float16 [48, f, H, W]."""
        latents = torch.empty(self.clips.spec.latent_shape, dtype=torch.float16)
        self.clips.read_into(clip, LATENTS, latents)
        return latents

    def read_first_state(self, clip: int) -> Tensor | None:
        """Return a baseline's first label [S], or None for another model. Raises UserError if the clip lacks it."""
        state_sampling = self._metadata.state_sampling
        if state_sampling is None:
            return None
        require_state(self.clips, [clip])
        return read_clip_state(self.clips, clip, state_sampling)[0]

    def read_actions(self, clip: int, frame_count: int) -> Tensor:
        """Return [frame_count, N], from the start of `clip` on through the clips that continue it."""
        record = self.clips.records[clip]
        if not record.has_actions:
            raise UserError(
                f"The clip {format_clip_name(record)} has no action table. Give --actions TABLE or --policy FILE."
            )
        segments = []
        for next_clip, first_new_row in self._neighbours.iterate_later_clips(clip):
            rows = self.clips.read_actions(next_clip, self._metadata.spec.game.axes)
            segments.append(rows[first_new_row:-1])
            available_frames = self.clips.records[next_clip].start_frame + len(rows) - record.start_frame
            if available_frames >= frame_count:
                return torch.cat([*segments, rows[-1:]])[:frame_count]
        raise UserError(
            f"From the clip {format_clip_name(record)} on, the cache has {available_frames:,} consecutive frames, "
            f"not {frame_count:,}. Lower --frames, or give --actions TABLE or --policy FILE."
        )

    def _read_prompts(self, clip: int) -> PromptEmbeddings:
        clips = self.clips
        prompt = clips.records[clip].prompt
        return embed_prompts(self._metadata, [prompt], clips.read_prompt_embedding, min_length=clips.longest_prompt)[
            prompt
        ]

    def _read_history(self, clip: int) -> HistoryBatch | None:
        history_clips = self._metadata.state_history_clips
        if history_clips == 0:
            return None
        record = self.clips.records[clip]
        chain = (
            self._get_history_neighbours(record.split).find_earlier_clips(clip, history_clips)
            if record.has_actions
            else []
        )
        return read_earlier_clips(self.clips, self._metadata.spec.game.actions, [chain], history_clips)

    @cached_property
    def _neighbours(self) -> Neighbours:
        return self._index_neighbours(range(len(self.clips)) if self._candidates is None else self._candidates)

    def _get_history_neighbours(self, split: str) -> Neighbours:
        if self._candidates is not None:
            return self._neighbours
        if split not in self._neighbours_by_split:
            indices = [index for index, record in enumerate(self.clips.records) if record.split == split]
            self._neighbours_by_split[split] = self._index_neighbours(indices)
        return self._neighbours_by_split[split]

    def _index_neighbours(self, indices: Iterable[int]) -> Neighbours:
        return Neighbours(self.clips.records, indices, self.clips.spec.num_frames, self.clips.stride)


def open_cached_starts(metadata: CheckpointMetadata, checkpoint: str, cache: str | None) -> CachedStarts:
    """Open `cache`, or else the checkpoint's own, and validate that the checkpoint can read it."""
    clips = metadata.open_cache(cache)
    metadata.check_cache(clips, checkpoint)
    return CachedStarts(clips, metadata)
