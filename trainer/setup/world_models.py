"""The builders of the modes with a DiT."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from stateplay_models.configs import LatentStateConfig
from stateplay_models.errors import UserError
from stateplay_models.tokenizer.model import GameTransitionTokenizer
from stateplay_models.weight_files import compute_tensor_digest
from stateplay_models.world.latent_state import validate_latent_frame_count
from trainer.checkpoint.state_record import Fingerprints
from trainer.config.settings import Settings
from trainer.data.video_batches import BaselineReader, VideoReader, require_state
from trainer.inference.preview import Preview
from trainer.objectives.explicit_state import ExplicitStateObjective
from trainer.objectives.latent_state import LatentStateObjective
from trainer.parts import LATENT_STATE, TOKENIZER, TOKENIZER_LOSS
from trainer.setup.job import Job
from trainer.setup.task import Task
from trainer.weights.build import build_model
from trainer.weights.initialization import initialize_parameters
from trainer.weights.metadata import CheckpointMetadata
from trainer.weights.settings import STATE_FLAG_PREFIX
from trainer.weights.tokenizer import make_tokenizer


class _BuiltModel(NamedTuple):
    model: Any
    metadata: CheckpointMetadata
    previewer: Preview | None


def build_latent_state(job: Job) -> Task:
    """Build the task of stage2, its ablations, or joint."""
    job.require_actions()
    _validate_latent_state_settings(job)
    settings = job.settings
    trains_tokenizer = TOKENIZER_LOSS in job.mode.parts
    tokenizer = None
    if TOKENIZER in job.mode.parts:
        tokenizer = make_tokenizer(settings, job.data).requires_grad_(trains_tokenizer)
    if trains_tokenizer:
        job.ranks.print_main("joint trains the tokenizer too, so the transition loss's targets can drift.")

    model, metadata, previewer = _build_world_model(
        job,
        latent_state=_create_latent_state_config(job, tokenizer),
        predicts_transitions=tokenizer is not None,
        tokenizer=tokenizer.config if tokenizer and trains_tokenizer else None,
    )
    model.transition_tokenizer = tokenizer

    # A trainable or random tokenizer needs no digest, because a resumed run restores it from its state.
    tokenizer_digest = None
    if tokenizer and not trains_tokenizer and settings.transition_tokenizer_ckpt:
        tokenizer_digest = compute_tensor_digest(tokenizer.state_dict().items())
    return Task(
        objective=LatentStateObjective(model, settings.tokenizer_loss_form if trains_tokenizer else None),
        read=VideoReader(job.data),
        metadata=metadata,
        fingerprints=Fingerprints(dit=metadata.dit_digest, tokenizer=tokenizer_digest),
        previewer=previewer,
    )


def build_baseline(job: Job) -> Task:
    job.require_actions()
    require_state(job.clips, job.split.train + job.split.validation)
    model, metadata, previewer = _build_world_model(job, state_sampling=job.settings.state_sampling)
    return Task(
        objective=ExplicitStateObjective(model),
        read=BaselineReader(job.data),
        metadata=metadata,
        fingerprints=Fingerprints(dit=metadata.dit_digest),
        previewer=previewer,
    )


def _validate_latent_state_settings(job: Job) -> None:
    settings = job.settings
    latent_frame_count = job.data.spec.latent_frames
    if TOKENIZER in job.mode.parts and settings.latent_state_num_tokens != settings.transition_tokenizer_num_tokens:
        raise UserError(
            f"--latent_state_num_tokens {settings.latent_state_num_tokens} must equal the tokenizer's "
            f"{settings.transition_tokenizer_num_tokens}: each state token predicts one code."
        )
    if settings.chunk_frames >= latent_frame_count:
        raise UserError(
            f"--chunk_frames {settings.chunk_frames} counts latent frames, of four video frames each, and the cache's "
            f"clips have only {latent_frame_count - 1} after the first."
        )
    if settings.chunk_frames and settings.latent_state_bidirectional:
        raise UserError(
            f"--latent_state_bidirectional leaks later actions with --chunk_frames {settings.chunk_frames}. "
            "Set it to false."
        )
    if LATENT_STATE in job.mode.parts:
        validate_latent_frame_count(latent_frame_count, settings.latent_state_max_frames)


def _create_latent_state_config(job: Job, tokenizer: GameTransitionTokenizer | None) -> LatentStateConfig | None:
    if LATENT_STATE not in job.mode.parts:
        return None
    spec = job.data.spec
    vocab_size = tokenizer.config.vocab_size if tokenizer else 0
    sizes = job.settings.get_config_arguments(STATE_FLAG_PREFIX, LatentStateConfig)
    config = LatentStateConfig(job.clips.token_width, spec.game.actions.size, spec.grid, vocab_size, **sizes)
    return replace(config, carries_state=job.settings.state_history_clips > 0)


def _build_world_model(job: Job, **model_fields: Any) -> _BuiltModel:
    """Load the backbone's DiT and initialize the new modules. `model_fields` are the mode's metadata fields."""
    settings = job.settings
    if settings.lora_rank:
        model_fields |= {"lora_rank": settings.lora_rank, "lora_target_modules": settings.lora_target_modules}
    metadata = job.create_metadata(
        float32_norms=settings.float32_norms,
        null_action=settings.null_action and settings.action_dropout_prob > 0,
        chunk_frames=settings.chunk_frames,
        state_history_clips=settings.state_history_clips if job.data.trains_with_history else 0,
        only_prompt=_find_only_prompt(job),
        **model_fields,
    )
    backbone = metadata.open_backbone()
    if not backbone.has_text_encoder and settings.prompt_dropout_prob not in (0, Settings.prompt_dropout_prob):
        raise UserError(f"--prompt_dropout_prob would do nothing: the {backbone.name} backbone reads no prompt.")

    # A model that will be sharded may not fit on one GPU, so it is built on the CPU.
    device = torch.device("cpu") if settings.sharding == "fsdp" else job.ranks.device
    model, dit_digest = build_model(metadata, backbone, device, job.dtype)
    initialize_parameters(model, settings.seed)
    previewer = Preview(model, backbone, job.data, metadata) if settings.preview_steps else None
    return _BuiltModel(model, replace(metadata, dit_digest=dit_digest), previewer)


def _find_only_prompt(job: Job) -> str | None:
    """Return the prompt of all training clips, if they share one and are also trained with the empty prompt."""
    prompts = {job.clips.records[index].prompt for index in job.split.train}
    if len(prompts) == 1 and 0 < job.settings.prompt_dropout_prob < 1:
        return prompts.pop()
    return None
