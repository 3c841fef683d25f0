"""Choosing the device and the precision."""

import gc
import os
import re
import shutil
import subprocess
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from medosjepa.compute.distributed import current_dist_context
from medosjepa.core.errors import UserError
from medosjepa.core.settings.choices import device_choice
from medosjepa.core.text import counted

# pip's default torch is built for CUDA 13, which dropped cards before Turing and drivers
# before 580. The build for CUDA 12.6 has both.
_INSTALL_CU126 = (
    "install torch's cu126 build (pip install --force-reinstall torch torchvision "
    "--index-url https://download.pytorch.org/whl/cu126)"
)


def choose_device(name: str | None, warn: Callable[[str], None] | None = None) -> torch.device:
    """The device called `name`, or by default the first GPU if the machine has one.

    A GPU that torch cannot use is an error, unless no device was named and `warn` is given: then
    this warns and falls back to the CPU. Inference passes `warn`, since its results are the same
    on the CPU. Training does not, since the CPU would change its default preset.
    """
    name = device_choice(name)
    if name == "cpu":
        return torch.device("cpu")
    if name == "auto" and not torch.cuda.is_available() and not _has_nvidia_gpu():
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    problem = _why_unusable(index)
    # Under torchrun a rank goes on to the GPU of its local rank, which may be an older card.
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if problem is None and 0 < local_rank < torch.cuda.device_count():
        problem = _why_unusable(local_rank)
    if problem is None:
        return torch.device("cuda", index)
    if name == "auto" and warn:
        warn(f"{problem}. Going on with the CPU; --device cpu silences this.")
        return torch.device("cpu")
    raise UserError(f"{problem}, or use --device cpu.")


def _gpus_are_hidden() -> bool:
    # Slurm uses the value NoDevFiles.
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def _has_nvidia_gpu() -> bool:
    """Whether the driver lists a GPU, even one that this build of torch cannot use."""
    if _gpus_are_hidden():
        return False
    if torch.backends.cuda.is_built():
        # device_count asks NVML, which answers even if the driver is too old for this CUDA.
        return torch.cuda.device_count() > 0
    tool = shutil.which("nvidia-smi")
    if tool is None:
        return False
    return subprocess.run([tool, "-L"], capture_output=True).stdout.startswith(b"GPU")


def _why_unusable(index: int) -> str | None:
    """The cause and the remedy, if torch cannot compute on GPU `index`."""
    if not torch.cuda.is_available():
        return f"CUDA is not available: {_why_no_cuda()}"
    count = torch.cuda.device_count()
    if index >= count:
        return f"There is no cuda:{index}: this machine has {count} GPU(s). Count from cuda:0"
    with warnings.catch_warnings(action="ignore"):  # torch's own warning names no build to install
        capability = torch.cuda.get_device_capability(index)
    targets = _build_targets()
    # Machine code (sm) runs on later cards of its own generation, and PTX (compute) on all later
    # ones. A ROCm build lists neither.
    if not targets or any(
        target <= capability and (kind == "compute" or target[0] == capability[0])
        for kind, target in targets
    ):
        return None
    is_older = capability < max(target for _, target in targets)
    remedy = _INSTALL_CU126 if is_older else "install a build of torch for a newer CUDA"
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(compute capability {capability[0]}.{capability[1]}). To use it, {remedy}"
    )


def _build_targets() -> list[tuple[str, tuple[int, int]]]:
    """The architectures that torch was built for, as in ("sm", (8, 6)) for sm_86."""
    matches = (re.match(r"(sm|compute)_(\d+)", arch) for arch in torch.cuda.get_arch_list())
    return [(match[1], divmod(int(match[2]), 10)) for match in matches if match]


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without it. Install a CUDA build of torch"
    if _gpus_are_hidden():
        return "CUDA_VISIBLE_DEVICES hides every GPU. Unset it"
    if _has_nvidia_gpu():
        return (
            f"this machine has an NVIDIA GPU, but torch {torch.__version__} cannot start CUDA "
            f"{torch.version.cuda} on it, most likely because the driver is too old. Update the "
            f"driver, or {_INSTALL_CU126}"
        )
    return f"torch {torch.__version__} finds no NVIDIA GPU with a driver. Check nvidia-smi"


def device_name(device: torch.device) -> str:
    """A description of the device for messages, with the number of other ranks."""
    other_ranks = current_dist_context().world_size - 1
    others = f" and {other_ranks} more" if other_ranks else ""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)}){others}"
    return f"cpu ({counted(torch.get_num_threads(), 'thread')}){others}"


def default_preset(device: torch.device) -> str:
    """The preset whose model suits the device. Its batch is fitted to the GPU's memory later."""
    if device.type != "cuda":
        return "tiny"
    return "base" if torch.cuda.get_device_properties(device).total_memory >= 30e9 else "small"


def uses_bfloat16(device: torch.device, precision: str) -> bool:
    """Whether to autocast to bfloat16.

    `auto` needs native support, because emulated bfloat16 is far slower than float32.
    """
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Make float32 mean float32 on a GPU. Use it as a context, or as a decorator.

    By default cuDNN rounds a convolution's float32 inputs to TF32, which has 10 bits of mantissa.
    Matrix products are rounded so only if the caller has asked for it.
    """
    was_allowed = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = was_allowed


def free_bytes(device: torch.device) -> int:
    """The GPU memory that torch may still reserve: what is free, within this process's limit."""
    free, total = torch.cuda.mem_get_info(device)
    limit = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free, int(limit) - torch.cuda.memory_reserved(device))


def release_memory() -> None:
    """Hand the memory of dropped tensors back to the GPU's driver."""
    gc.collect()
    torch.cuda.empty_cache()
