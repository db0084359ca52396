"""The flags that decide which batches a run sees."""

from dataclasses import dataclass

from cache.runtime.flags import (
    create_choice_parser,
    create_int_parser,
    flag,
    parse_fraction,
    parse_location,
    parse_non_negative_int,
    parse_positive_int,
    parse_probability,
    runtime_flag,
)
from stateplay_models.configs import StateSampling
from trainer.parts import CHUNKS, DIT, EXPLICIT_STATE, LATENT_STATE, MODE_DEFAULT_HELP


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    cache: str = runtime_flag(
        parse_location, "A directory or an fsspec URL. Default: the tokenizer's or the checkpoint's."
    )
    val_fraction: float | None = flag(
        parse_fraction, "Fraction of the clips to validate on. Default: the cache's split.", None
    )
    seed: int = flag(parse_non_negative_int, "Seeds new weights, the data order and the noise.", 0)
    batch_size: int = runtime_flag(create_int_parser(2**16), "Clips per micro-batch on each rank." + MODE_DEFAULT_HELP)
    gradient_accumulation_steps: int = runtime_flag(create_int_parser(2**16), "Micro-batches per optimizer step.", 1)
    max_train_steps: int | None = runtime_flag(
        parse_positive_int, "Total number of optimizer steps." + MODE_DEFAULT_HELP, replaces="num_epochs"
    )
    num_epochs: int | None = runtime_flag(
        parse_positive_int,
        "Number of epochs. With --max_train_steps, the shorter limit applies.",
        None,
        replaces="max_train_steps",
    )
    dataset_num_workers: int = runtime_flag(
        create_int_parser(256, 0), "Prefetching threads. Default: 8 on a GPU, else 0."
    )
    chunk_frames: int = flag(
        create_int_parser(8192, 0), "Train a causal model, in chunks of N latent frames.", 0, CHUNKS
    )
    state_history_clips: int = flag(
        create_int_parser(256, 0), "Roll the state through up to N earlier clips of the recording.", 0, LATENT_STATE
    )
    prompt_dropout_prob: float = flag(parse_probability, "Probability that a clip gets the empty prompt.", 0.1, DIT)
    action_dropout_prob: float = flag(parse_probability, "Probability that a clip gets the null action.", 0.0, DIT)
    axes: tuple[str, ...] = flag(None, "The cache's axes when the run began, at the starting weights' scales.", ())
    null_action: bool = flag(None, "Dropped actions have an embedding of their own.", True)
    timestep_sampling: str = flag(
        create_choice_parser("weighted", "uniform"),
        "How timesteps are sampled: weighted (in proportion to their loss weight) or uniform.",
        "weighted",
        DIT,
    )
    min_timestep_boundary: float = flag(
        parse_probability, "Start of the timestep range, from 0 (pure noise) to 1.", 0.0, DIT
    )
    max_timestep_boundary: float = flag(parse_probability, "End of the timestep range.", 1.0, DIT)
    state_sampling: StateSampling = flag(
        create_choice_parser("end", "avg", "interpolation"),
        "How state rows are reduced to latent frames: end, avg or interpolation.",
        "end",
        EXPLICIT_STATE,
    )
