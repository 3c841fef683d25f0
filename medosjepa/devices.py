"""Choosing the device and the precision."""

import os
import re

import torch

from medosjepa.distributed import current_team
from medosjepa.errors import UserError


def choose_device(name: str | None) -> torch.device:
    """The named device, or the best one present. One that is missing is never replaced."""
    name = (name or "auto").strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise UserError(f"Unknown device '{name}'. Use cpu, cuda or cuda:N.")
    if not torch.cuda.is_available():
        raise UserError(f"CUDA is not available: {_why_no_cuda()}, or use --device cpu.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise UserError(
            f"There is no {name}: this machine has {count} GPU(s), counted from cuda:0."
        )
    return torch.device("cuda", index)


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without it. Install a CUDA build of torch"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU. Unset it"
    return (
        f"torch {torch.__version__} finds no NVIDIA GPU with a driver for CUDA "
        f"{torch.version.cuda}. Check nvidia-smi"
    )


def device_name(device: torch.device) -> str:
    others = f" and {more} more" if (more := current_team().size - 1) else ""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)}){others}"
    return f"cpu ({torch.get_num_threads()} threads){others}"


def default_preset(device: torch.device) -> str:
    if device.type != "cuda":
        return "tiny"
    return "base" if torch.cuda.get_device_properties(device).total_memory >= 30e9 else "small"


def uses_bfloat16(device: torch.device, precision: str) -> bool:
    """With `auto`, only where the hardware has it: emulated, it is far slower than float32."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()
