"""The flags that decide which model a run trains, and from which weights."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from cache.runtime import flags
from cache.runtime.flags import (
    create_choice_parser,
    create_int_parser,
    flag,
    parse_boolean,
    parse_fraction,
    parse_names,
    parse_path,
    runtime_flag,
)
from stateplay_models.configs import LatentStateConfig, TokenizerConfig
from trainer.parts import ACTION_HEAD, DIT, LATENT_STATE, LORA, TOKENIZER, TOKENIZER_LOSS, TRANSITION_LOSS, WARM_START

# A size flag's name is one of these prefixes, followed by the name of a field of the config.
STATE_FLAG_PREFIX = "latent_state_"
TOKENIZER_FLAG_PREFIX = "transition_tokenizer_"
DEFAULT_LORA_TARGETS = ("q", "k", "v", "o", "ffn.0", "ffn.2")

parse_small_count = create_int_parser(256)
parse_size = create_int_parser(8192)
parse_ratio = flags.create_positive_float_parser(64)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    backbone: str | None = runtime_flag(str, "The directory of the cache's backbone, if it has moved.", None, DIT)
    transition_tokenizer_ckpt: str | None = runtime_flag(
        parse_path,
        "A tokenizer, or a checkpoint that contains one. In stage1, a warm start.",
        None,
        TOKENIZER,
        alias="tokenizer",
        replaces="allow_random_tokenizer",
    )
    allow_random_tokenizer: bool = flag(
        parse_boolean,
        "Use an untrained tokenizer, for debugging.",
        False,
        TRANSITION_LOSS,
        replaces="transition_tokenizer_ckpt",
    )
    resume_from_ckpt: str | None = runtime_flag(
        parse_path,
        "Initialize from a checkpoint of this trainer or of StatePlay.",
        None,
        WARM_START,
        replaces="resume_state",
    )
    checkpoint: str | None = runtime_flag(
        parse_path, "The world model whose latent state the action head reads.", None, ACTION_HEAD
    )
    head: str = flag(
        create_choice_parser("diffusion", "regression"),
        "The type of action head: diffusion or regression.",
        "diffusion",
        ACTION_HEAD,
    )
    precision: str = flag(
        create_choice_parser("bf16", "fp8", "fp32"), "bf16, fp8 or fp32. Default: bf16 on a GPU, else fp32."
    )
    float32_norms: bool = flag(None, "Norms, modulation and time embedding train in float32.", True)
    trainable_filter: tuple[str, ...] = flag(parse_names, "Train only parameters whose names contain one of A,B,C.", ())
    trainable_filter_exclude: tuple[str, ...] = flag(
        parse_names, "Then freeze those whose names contain one of these.", ()
    )
    lora_rank: int = flag(
        create_int_parser(8192, 0), "Train LoRA adapters of this rank in place of Wan's weights.", 0, DIT
    )
    lora_target_modules: tuple[str, ...] = flag(
        parse_names, "The linear layers of Wan's blocks that get adapters.", DEFAULT_LORA_TARGETS, LORA
    )

    latent_state_num_tokens: int = flag(
        parse_small_count, "State tokens per latent frame.", LatentStateConfig.num_tokens, LATENT_STATE
    )
    latent_state_dim: int = flag(parse_size, "The width of a state token.", LatentStateConfig.dim, LATENT_STATE)
    latent_state_initializer_layers: int = flag(
        parse_small_count,
        "Layers of the initializer, which reads the first frame.",
        LatentStateConfig.initializer_layers,
        LATENT_STATE,
    )
    latent_state_transition_layers: int = flag(
        parse_small_count, "Layers of the state transition.", LatentStateConfig.transition_layers, LATENT_STATE
    )
    latent_state_num_heads: int = flag(parse_small_count, "Attention heads.", LatentStateConfig.num_heads, LATENT_STATE)
    latent_state_mlp_ratio: float = flag(
        parse_ratio, "MLP width over token width.", LatentStateConfig.mlp_ratio, LATENT_STATE
    )
    latent_state_dropout: float = flag(parse_fraction, "Dropout probability.", LatentStateConfig.dropout, LATENT_STATE)
    latent_state_max_frames: int = flag(
        parse_size, "The maximum number of latent frames per clip.", LatentStateConfig.max_frames, LATENT_STATE
    )
    latent_state_bidirectional: bool = flag(
        parse_boolean, "Let a frame attend to later states too.", LatentStateConfig.bidirectional, LATENT_STATE
    )
    transition_tokenizer_num_tokens: int = flag(
        parse_small_count, "Codes per transition.", TokenizerConfig.num_tokens, TOKENIZER
    )
    transition_tokenizer_dim: int = flag(parse_size, "The tokenizer's width.", TokenizerConfig.dim, TOKENIZER)
    transition_tokenizer_layers: int = flag(
        parse_small_count, "Layers of the encoder, and of the reconstruction head.", TokenizerConfig.layers, TOKENIZER
    )
    transition_tokenizer_heads: int = flag(parse_small_count, "Attention heads.", TokenizerConfig.heads, TOKENIZER)
    transition_tokenizer_mlp_ratio: float = flag(
        parse_ratio, "MLP width over token width.", TokenizerConfig.mlp_ratio, TOKENIZER
    )
    transition_tokenizer_dropout: float = flag(
        parse_fraction, "Dropout probability.", TokenizerConfig.dropout, TOKENIZER_LOSS
    )
    transition_tokenizer_fsq_levels: tuple[int, ...] = flag(
        flags.parse_positive_ints, "Quantization levels of each FSQ dimension.", TokenizerConfig.fsq_levels, TOKENIZER
    )
    transition_vocab_size: int | None = runtime_flag(
        flags.parse_positive_int, "Must equal the product of the FSQ levels.", None, TOKENIZER
    )

    @property
    def parent_files(self) -> list[Path]:
        """The weights files that the run depends on."""
        locations = (self.transition_tokenizer_ckpt, self.checkpoint, self.resume_from_ckpt)
        return [Path(location) for location in locations if location]

    def get_config_arguments(self, prefix: str, config_type: type) -> dict[str, Any]:
        """Return the values of the size flags with `prefix`, as keyword arguments for `config_type`."""
        arguments = {}
        for config_field in fields(config_type):
            flag_name = prefix + config_field.name
            if hasattr(self, flag_name):
                arguments[config_field.name] = getattr(self, flag_name)
        return arguments


def get_size_flags(prefix: str, config: Any) -> dict[str, Any]:
    """Return the flag values that reproduce the sizes of a saved `config`, if there is one. Dropout is no size."""
    if not config:
        return {}
    values = {prefix + name: value for name, value in vars(config).items() if name != "dropout"}
    known_flags = flags.get_flags(ModelSettings)
    return {name: value for name, value in values.items() if name in known_flags}
