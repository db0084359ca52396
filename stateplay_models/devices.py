"""Selecting the device, and querying what it supports."""

import importlib.util
import os
import re
import shutil
import sysconfig
from pathlib import Path

import torch

from stateplay_models.configs import WAN
from stateplay_models.errors import UserError

WAN_DIT_WIDTH = 3072  # of Wan2.2-TI2V-5B's DiT
MIN_BFLOAT16_CAPABILITY = (8, 0)
MIN_FLOAT8_CAPABILITY = (8, 9)


def select_device(requested: str = "auto") -> torch.device:
    """Return the device for a value of --device. Under a launcher, a GPU is the one that accelerate gave this rank."""
    if not _is_cpu_requested(requested) and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if requested == "cuda":
        raise UserError(f"--device cuda, but torch sees no GPU: {_explain_missing_gpu()}")
    return torch.device("cpu")


def describe_device(device: torch.device, requested: str, backbone: str, width: int) -> str:
    """Return the log line that names the device.

    Raises a UserError if Wan would fall back to the CPU at its full `width`, or because of an outdated driver.
    """
    if device.type == "cuda":
        return f"Device:   {torch.cuda.get_device_name(device)} ({device})"
    if _is_cpu_requested(requested):
        return "Device:   cpu"
    cause = _explain_missing_gpu()
    is_driver_outdated = "too old" in cause
    if backbone == WAN and (width >= WAN_DIT_WIDTH or is_driver_outdated):
        raise UserError(
            f"torch {torch.__version__} sees no GPU: {cause} Install a build of torch that matches the driver (see "
            "nvidia-smi), or pass --device cpu. On a CPU, Wan needs about 80 GB per rank and is very slow."
        )
    return f"Device:   cpu, because torch sees no GPU: {cause}"


def _is_cpu_requested(requested: str) -> bool:
    if requested != "auto":
        return requested == "cpu"
    are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    accelerate_uses_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    return are_gpus_hidden or accelerate_uses_cpu


def _explain_missing_gpu() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        first_sentence = re.split(r"\. |\n", str(error))[0]
        return first_sentence.rstrip(".") + "."
    return "CUDA lists no device."


def can_use_float8(device: torch.device) -> bool:
    if not can_compile(device) or torch.version.hip:  # AMD GPUs report a capability, but have other float8 formats
        return False
    return torch.cuda.get_device_capability(device) >= MIN_FLOAT8_CAPABILITY


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which models run on `device`."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def can_compile(device: torch.device) -> bool:
    """Return whether Triton kernels, including those of torch.compile, can run on `device`."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < MIN_BFLOAT16_CAPABILITY:
        return False
    if os.environ.get("TORCH_COMPILE_DISABLE") == "1" or importlib.util.find_spec("triton") is None:
        return False
    # Triton builds its launchers as C extensions.
    has_c_compiler = any(shutil.which(compiler) for compiler in (os.environ.get("CC", "gcc"), "clang"))
    has_python_headers = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists()
    return has_c_compiler and has_python_headers


def get_usable_memory(device: torch.device) -> int:
    """Return the GPU bytes that this process can use: free plus already reserved, up to its memory fraction."""
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(device))
    return min(free_bytes + torch.cuda.memory_reserved(device), allowed_bytes)
