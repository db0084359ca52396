"""The parts that a run may have. A mode is a set of parts, and a flag may require one."""

from enum import Enum


class Part(Enum):
    """The value completes the message "this run has no ..."."""

    DIT = "DiT"
    LATENT_STATE = "latent state to train"
    TRANSITION_LOSS = "transition loss"
    TOKENIZER = "tokenizer"
    TOKENIZER_LOSS = "tokenizer to train"
    EXPLICIT_STATE = "explicit state"
    ACTION_HEAD = "action head"
    WARM_START = "weights to start from"
    CHUNKS = "causal form"
    LORA = "LoRA (--lora_rank)"


DIT = Part.DIT
LATENT_STATE = Part.LATENT_STATE
TRANSITION_LOSS = Part.TRANSITION_LOSS
TOKENIZER = Part.TOKENIZER
TOKENIZER_LOSS = Part.TOKENIZER_LOSS
EXPLICIT_STATE = Part.EXPLICIT_STATE
ACTION_HEAD = Part.ACTION_HEAD
WARM_START = Part.WARM_START
CHUNKS = Part.CHUNKS
LORA = Part.LORA

MODE_DEFAULT_HELP = " Default: by mode and backbone."  # appended to the help of flags whose default the mode sets
