"""`Scores`, the results of one checkpoint, and `Scorer`, the data and probes with which all are measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cache.format import LATENTS
from cache.runtime.ranks import Ranks
from stateplay_models.configs import LATENT_CHANNELS, TINY
from trainer.data.dataset import RunData
from trainer.data.order import Draw, derive_seed
from trainer.data.settings import DataSettings
from trainer.data.split import Split
from trainer.evaluation import probes
from trainer.evaluation.clips import EvaluationClips
from trainer.evaluation.statistics import Statistic
from trainer.weights.metadata import CheckpointMetadata

SMALL_MODEL_BATCH_SIZE = 8
TINY_PIXEL_SHUFFLE_FACTOR = 4  # the tiny backbone's codec folds 4 x 4 pixels into the channels


class ExampleVideo(NamedTuple):
    clip: int
    generated: np.ndarray  # uint8 [T, H, W, 3], downsampled
    real: np.ndarray


@dataclass
class Scores:
    """The results of one checkpoint. The `score_*` functions fill them in."""

    path: Path
    metadata: CheckpointMetadata
    metrics: dict[str, Statistic] = field(default_factory=dict)
    references: dict[str, float] = field(default_factory=dict)  # values that do not depend on the checkpoint
    curves: dict[str, list[float]] = field(default_factory=dict)  # a value for each generated latent frame
    codes: Tensor | None = None  # a tokenizer's codes of the scored clips, [clips, f-1, M]
    change_scale: float | None = None  # the unit of a tokenizer's loss
    example_videos: list[ExampleVideo] = field(default_factory=list)

    @property
    def is_world_model(self) -> bool:
        return bool(self.metadata.dit_digest) and self.path.suffix == ".safetensors"


@dataclass
class Scorer:
    clips: EvaluationClips
    ranks: Ranks
    seed: int
    inverse_model: nn.Module | None = None  # set by `fit_inverse_model`

    @cached_property
    def labels(self) -> probes.StepLabels | None:
        """The probes' targets, or None, with a note in the report, if the clips provide none."""
        clips = self.clips
        records = clips.dataset.records
        if not clips.probe_training:
            cause = "the cache has no training clip to fit them to. Build it with --val_fraction 0.5"
        elif not all(records[index].has_actions for index in clips.scored + clips.probe_training):
            cause = "the clips have no action tables"
        else:
            labels = probes.StepLabels(clips.dataset.spec.game.actions, self.read_actions(clips.probe_training))
            if labels.output_count > 0:
                return labels
            cause = f"fewer than two combinations of buttons occur in {probes.MIN_EXAMPLES} steps of the training clips"
        clips.add_note(f"The metrics that need a probe are left out: {cause}.")
        return None

    def fit_inverse_model(self) -> None:
        """Fit the inverse model on the main rank, and broadcast it. Every rank must call this."""
        assert self.labels
        shuffle_factor = TINY_PIXEL_SHUFFLE_FACTOR if self.clips.dataset.backbone_name == TINY else 1
        model = None
        if self.ranks.is_main:
            build_model = partial(probes.InverseModel, self.labels.output_count, LATENT_CHANNELS, shuffle_factor)
            inputs = probes.pair_latent_frames(self.read_latents(self.clips.probe_training))
            model = self.fit_probe(build_model, inputs).cpu()
        model = self.ranks.broadcast(model)
        assert model is not None
        self.inverse_model = model.to(self.ranks.device)

    def predict_actions(self, latents: Tensor) -> Tensor:
        """Return the inverse model's outputs [clips, n, output_count] for `latents` [clips, 48, 1+n, H, W]."""
        assert self.inverse_model is not None
        return probes.run_probe(self.inverse_model, probes.pair_latent_frames(latents))

    def fit_probe(self, build_model: Callable[[], nn.Module], inputs: Tensor) -> nn.Module:
        """Fit a model that predicts the actions of the `probe_training` clips from `inputs` [clips, n, ...]."""
        assert self.labels
        targets = self.labels.compute_targets(self.read_actions(self.clips.probe_training))
        return probes.fit_probe(build_model, inputs, targets, self.labels.class_count, self.ranks.device, self.seed)

    def create_run_data(self, metadata: CheckpointMetadata) -> RunData:
        """Return the clips, to be read as the run of `metadata` read them."""
        settings = DataSettings(
            cache=self.clips.dataset.location,
            batch_size=1,
            max_train_steps=None,
            dataset_num_workers=0,
            axes=tuple(map(str, metadata.spec.game.axes)),
            chunk_frames=metadata.chunk_frames,
            state_history_clips=metadata.state_history_clips,
            state_sampling=metadata.state_sampling or "end",
        )
        return RunData(self.clips.dataset, Split(self.clips.training, self.clips.unseen), settings, self.ranks)

    def create_draw(self, clip: int, noise_level: float = 0.0) -> Draw:
        """Return a draw whose seed depends on the clip's content, so that every checkpoint gets the same noise."""
        seed = derive_seed(self.seed, self.clips.dataset.records[clip].key, str(noise_level))
        return Draw(clip, seed, noise_level, False)

    def read_actions(self, indices: Sequence[int]) -> Tensor:
        """Return [clips, 4(f-1), N], the rows that lead to each clip's frames."""
        return torch.stack([self.clips.dataset.read_actions(index)[:-1] for index in indices])

    def read_latents(self, indices: Sequence[int]) -> Tensor:
        """Return float16 [clips, 48, f, H, W]."""
        latents = torch.empty(len(indices), *self.clips.dataset.spec.latent_shape, dtype=torch.float16)
        for index, clip_latents in zip(indices, latents, strict=True):
            self.clips.dataset.read_into(index, LATENTS, clip_latents)
        return latents
