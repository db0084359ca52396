"""The builders of the modes without a DiT. They do not import DiffSynth."""

from functools import partial
from pathlib import Path

from trainer.checkpoint.state_record import Fingerprints
from trainer.data.batches import read_action_batch, read_tokenizer_batch
from trainer.objectives.action_head import ActionObjective
from trainer.objectives.tokenizer import TokenizerObjective
from trainer.setup.job import Job
from trainer.setup.task import Task
from trainer.weights.initialization import initialize_parameters
from trainer.weights.policy import Policy
from trainer.weights.tokenizer import make_tokenizer


def build_tokenizer(job: Job) -> Task:
    tokenizer = make_tokenizer(job.settings, job.data)
    patch_embedding = job.clips.load_patch_embedding().to(job.ranks.device)
    derives_tokens = not job.clips.tokens_stored
    objective = TokenizerObjective(
        tokenizer, patch_embedding, job.clips.spec, derives_tokens, job.dtype, job.settings.tokenizer_loss_form
    )
    return Task(
        objective=objective,
        read=partial(read_tokenizer_batch, job.data),
        metadata=job.create_metadata(tokenizer=tokenizer.config),
    )


def build_action_head(job: Job) -> Task:
    job.require_actions()
    assert job.parent and job.settings.checkpoint
    policy = Policy(Path(job.settings.checkpoint), job.settings.head)
    initialize_parameters(policy.head, job.settings.seed, "action_head.")
    job.parent.check_cache(job.clips, job.settings.checkpoint)
    return Task(
        objective=ActionObjective(policy),
        read=partial(read_action_batch, job.data),
        metadata=job.create_metadata(head=job.settings.head, rollout_digest=policy.rollout_digest),
        fingerprints=Fingerprints(checkpoint=policy.rollout_digest),
    )
