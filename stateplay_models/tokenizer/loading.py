"""Loading a trained tokenizer from its own file, or from a checkpoint that contains one."""

from os import PathLike
from pathlib import Path

from torch import Tensor

from stateplay_models.configs import TOKENIZER_FORMAT, TokenizerConfig, convert_lists_to_tuples
from stateplay_models.errors import UserError
from stateplay_models.tokenizer.model import GameTransitionTokenizer
from stateplay_models.weight_files import (
    describe_shape_differences,
    read_description,
    read_trained_weights,
    report_invalid_description,
)

TOKENIZER_PREFIX = "transition_tokenizer."  # of the tokenizer's tensor names in a checkpoint
SIZE_BUFFERS = ("heads", "quantizer.levels")  # sizes that are stored as values, since no shape shows them


def load_tokenizer(path: str | PathLike[str], config: TokenizerConfig | None = None) -> GameTransitionTokenizer:
    """Return a frozen tokenizer in eval mode. Its sizes come from `config`, else from the file, else the defaults."""
    path = Path(path)
    saved = read_tokenizer_tensors(path)
    tokenizer = GameTransitionTokenizer(config or _read_config(path))
    expected = tokenizer.state_dict()
    if saved.keys().isdisjoint(expected):
        raise UserError(f"{path} contains no transition tokenizer. Stage 1 writes one as transition_tokenizer.pt.")

    differences = describe_shape_differences(saved, expected) or _describe_size_differences(saved, expected)
    if differences:
        raise UserError(
            f"The tokenizer in {path} has other sizes than expected: {differences}. "
            "Keep its JSON file beside it, or set the --transition_tokenizer_* flags to the sizes it was trained with."
        )
    tokenizer.load_state_dict(saved)
    return tokenizer.requires_grad_(False).eval()


def read_tokenizer_tensors(path: Path) -> dict[str, Tensor]:
    """Read the tensors under `PREFIX`, without that prefix. A file that has none is taken as a bare state dict."""
    tensors = read_trained_weights(path)
    prefixed = {
        name.partition(TOKENIZER_PREFIX)[2]: tensor for name, tensor in tensors.items() if TOKENIZER_PREFIX in name
    }
    return prefixed or tensors


def _read_config(path: Path) -> TokenizerConfig | None:
    values = read_description(path).get("tokenizer")
    if not values:
        return None
    with report_invalid_description(path):
        return TOKENIZER_FORMAT.deserialize(convert_lists_to_tuples(values))


def _describe_size_differences(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> str:
    differences = []
    for name in SIZE_BUFFERS:
        actual_size = actual[name].tolist()
        expected_size = expected[name].tolist()
        if actual_size != expected_size:
            differences.append(f"{name} is {actual_size}, not {expected_size}")
    return "; ".join(differences)
