"""One rank's work: prompts go through the text encoder, and then clips through the VAE into shards."""

import gc
import time
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cache.builder.async_copy import AsyncCopier
from cache.builder.decode import ClipDecoder
from cache.builder.memory import translate_out_of_memory
from cache.builder.work import EncodeFailures, EncodeWork
from cache.builder.writer import ShardWriter, TokenWriter, write_array
from cache.format import LATENTS, TOKENS, Row, get_prompt_path
from cache.io.progress import create_progress_bar
from cache.store import CorruptionError, Store
from stateplay_models.backbones import open_backbone
from stateplay_models.errors import UserError

# A shard is published at either limit. A killed rank loses the shard that it was filling.
SHARD_CLIPS = 128
SHARD_SECONDS = 30

FLOAT16_POSITIVE_INFINITY_BITS = 0x7C00
FLOAT16_NEGATIVE_INFINITY_BITS = 0xFC00


@torch.no_grad()
def encode_work(work: EncodeWork, device: torch.device, core_count: int, show_progress: bool) -> EncodeFailures:
    """Encode and write everything in `work`, and return the videos that failed."""
    encoder = _RankEncoder(work, device, show_progress)
    if work.prompts:
        encoder.encode_prompts()
        gc.collect()  # frees the text encoder before the VAE is loaded
        torch.cuda.empty_cache()
    with translate_out_of_memory(work.index.spec):
        if work.rows_without_tokens:
            encoder.add_missing_tokens()
        if work.segments:
            encoder.encode_clips(core_count)
    return encoder.failures


class _RankEncoder:
    """The `encode_*` methods run on the calling thread, and the `_write_*` methods on the copier's threads."""

    def __init__(self, work: EncodeWork, device: torch.device, show_progress: bool) -> None:
        self._work = work
        self._device = device
        self._show_progress = show_progress
        self._backbone = open_backbone(work.index.backbone.location)
        self.failures: EncodeFailures = {}

    def encode_prompts(self) -> None:
        text_encoder = self._backbone.load_text_encoder(self._device)
        with AsyncCopier(torch.device("cpu")) as copier:
            prompts = create_progress_bar(
                "Encoding prompts", self._work.prompts, unit="prompt", enabled=self._show_progress
            )
            for prompt in prompts:
                embedding = text_encoder(prompt).half()
                copier.download([embedding], partial(self._write_prompt, prompt))

    def add_missing_tokens(self) -> None:
        """Compute tokens from stored latents, without the VAE."""
        work = self._work
        patch_embedding = self._backbone.load_patch_embedding().to(self._device)
        bar = create_progress_bar(
            "Writing tokens", total=work.token_row_count, unit="clip", enabled=self._show_progress
        )
        with AsyncCopier(self._device) as copier, bar:
            for rows in work.rows_without_tokens:
                shard_path = rows[0].array_path.removesuffix(f"/{LATENTS}")
                writer = TokenWriter(work.root, work.index, shard_path, [row.row_index for row in rows])
                last_publish_time = time.monotonic()
                for row in rows:
                    tokens = patch_embedding(self._read_latents(row).to(self._device))
                    copier.download([tokens], partial(writer.write_tokens, row.row_index))
                    if row is rows[-1] or time.monotonic() - last_publish_time > SHARD_SECONDS:
                        copier.run_after_callbacks(writer.publish)
                        last_publish_time = time.monotonic()
                    bar.update()

    def encode_clips(self, core_count: int) -> None:
        work = self._work
        patch_embedding = self._backbone.load_patch_embedding().to(self._device) if work.index.tokens_stored else None
        decoder = ClipDecoder(work.segments, work.index.spec, self._device, core_count, self.failures)
        with decoder, AsyncCopier(self._device) as copier:
            encoder = self._backbone.load_encoder(self._device)
            shard = ShardWriter(work.root, work.index)
            row_index = 0
            shard_start_time = time.monotonic()
            try:
                for clip in create_progress_bar(
                    "Encoding clips", decoder, work.clip_count, "clip", enabled=self._show_progress
                ):
                    latents = encoder.encode(copier.upload(clip.frames)).half().contiguous()
                    features = [latents, patch_embedding(latents)] if patch_embedding else [latents]
                    write_clip = partial(self._write_clip, shard, row_index, clip.video_digest, clip.frames_id)
                    copier.download(features, write_clip)
                    row_index += 1

                    if row_index == SHARD_CLIPS or time.monotonic() - shard_start_time > SHARD_SECONDS:
                        finished_shard = shard
                        shard = ShardWriter(work.root, work.index)
                        copier.run_after_callbacks(finished_shard.publish)
                        row_index = 0
                        shard_start_time = time.monotonic()
            finally:  # also after Ctrl-C or an error, so that the encoded clips are kept
                copier.run_after_callbacks(shard.publish)

    def _read_latents(self, row: Row) -> Tensor:
        try:
            latents = Store(self._work.root).read(self._work.index.get_extent(LATENTS, row))
        except CorruptionError as error:
            raise UserError(f"Cannot compute {TOKENS}: {error}. Add --verify to repair the cache.") from error
        return torch.from_numpy(latents)

    def _write_prompt(self, prompt: str, arrays: list[np.ndarray]) -> None:
        (embedding,) = arrays
        if not _is_finite(embedding):
            raise UserError(f"The text encoder gave non-finite values for {prompt!r:.80}. Check its weights.")
        weights_digest = self._work.index.backbone.digests["text_encoder"]
        write_array(self._work.root, get_prompt_path(prompt), embedding, weights_digest)

    def _write_clip(
        self, shard: ShardWriter, row_index: int, video_digest: str, frames_id: str, features: list[np.ndarray]
    ) -> None:
        if all(_is_finite(values) for values in features):
            shard.write_clip(row_index, frames_id, features)
        else:
            self.failures[video_digest] = "the encoder gave non-finite latents for it"


def _is_finite(values: np.ndarray) -> bool:
    """Test float16 values by their bits, on which NumPy is far faster. NaNs lie above the infinity of their sign."""
    largest_positive_bits = values.view(np.int16).max()
    largest_negative_bits = values.view(np.uint16).max()
    return bool(
        largest_positive_bits < FLOAT16_POSITIVE_INFINITY_BITS
        and largest_negative_bits < FLOAT16_NEGATIVE_INFINITY_BITS
    )
