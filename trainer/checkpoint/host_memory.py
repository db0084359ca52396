"""Host buffers for a copy of a state, so that training continues while the copy is written."""

import weakref

import psutil
import torch
from torch import Tensor

from stateplay_models.errors import UserError

_MIN_PINNED_BYTES = 2**20


def allocate_host_buffers[Key](
    tensors: dict[Key, Tensor], device: torch.device, reserved_bytes: int
) -> dict[Key, Tensor]:
    """Allocate a CPU tensor for each of `tensors`, pinned if `device` is a GPU. `reserved_bytes` must remain free."""
    required_bytes = reserved_bytes + sum(tensor.nbytes for tensor in tensors.values())
    available_bytes = psutil.virtual_memory().available
    if required_bytes > available_bytes:
        raise UserError(
            f"Saving needs {required_bytes / 1e9:.1f} GB of RAM on this rank, but {available_bytes / 1e9:.1f} GB are "
            "available. Free memory, use more machines, or train fewer weights with --lora_rank."
        )
    buffers = {key: torch.zeros(tensor.shape, dtype=tensor.dtype) for key, tensor in tensors.items()}
    if device.type == "cuda":
        torch.cuda.set_device(device)
        for buffer in buffers.values():
            if buffer.nbytes >= _MIN_PINNED_BYTES:
                _pin_in_place(buffer)
    return buffers


def _pin_in_place(buffer: Tensor) -> None:
    """Torch's pinned allocator would round each size up to a power of two."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
    finalizer = weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr())
    finalizer.atexit = False
