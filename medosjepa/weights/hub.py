"""Fetching and reading a public model's files, from the Hugging Face hub or a local folder."""

import argparse
import errno
import json
import pickle
import re
import threading
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path, PosixPath
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from medosjepa.core.errors import UserError
from medosjepa.weights.importing.surgical import HUB_FILES

CONFIG_FILE = "config.json"
PREPROCESSING_FILE = "preprocessor_config.json"
PUBLIC_SETS_KEY = "public_sets"  # in the config of our exports, as in a model card
SAFE_WEIGHTS_FILE = "model.safetensors"
PICKLED_WEIGHTS_FILE = "pytorch_model.bin"
# The entries under which training code keeps a network. A teacher is the one that gets evaluated.
_NETWORK_ENTRIES = ("teacher", "target_encoder", "state_dict", "model_state_dict", "model")
_MAX_JSON_BYTES = 20_000_000  # a config that names ImageNet-21k's classes takes 2 MB
_ANSWER_SECONDS = 8  # after which a silent hub counts as out of reach
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EIO)


class NotFetched(UserError):
    """The hub cannot be reached, or does not give this model."""


class _Unread:
    """Takes the place of a checkpoint's NumPy values, such as its best loss, which we never use."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


# What training scripts save beside their weights. The first two classes only hold values.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    PosixPath,
    (_Unread, "numpy.dtype"),
    (_Unread, "numpy.ndarray"),
    (_Unread, "numpy.core.multiarray.scalar"),  # NumPy 1
    (_Unread, "numpy.core.multiarray._reconstruct"),
    (_Unread, "numpy._core.multiarray.scalar"),  # NumPy 2
    (_Unread, "numpy._core.multiarray._reconstruct"),
]


def is_cached(name: str) -> bool:
    """Whether a hub model's weights are in Hugging Face's cache on this disk."""
    return _cached(name, HUB_FILES.get(name.lower(), SAFE_WEIGHTS_FILE)) is not None


def _cached(name: str, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError):  # an unusable cache is reported by the download
        if isinstance(path := try_to_load_from_cache(name, file), str):
            return Path(path)
    return None


def fetch(name: str, file: str) -> Path:
    """The local path of a hub model's file, downloaded if need be. Its files share one folder.

    A model that is in the cache is used as it is, without the network.
    """
    from huggingface_hub import constants, hf_hub_download

    if is_cached(name) and (path := _cached(name, file)):
        return path
    try:
        _ask_for(name, file)
        return Path(hf_hub_download(name, file))
    except Exception as error:  # each version of the hub's client has its own error classes
        if _is_local(error):
            raise UserError(
                f"The {file} of {name} cannot be stored in Hugging Face's cache, "
                f"{constants.HF_HUB_CACHE}: {error}. Make room there, or set HF_HOME to a folder "
                "that you can write to. HF_HUB_CACHE, if it is set, overrides HF_HOME."
            ) from error
        responses = [getattr(each, "response", None) for each in (error, error.__cause__)]
        refused = any(getattr(each, "status_code", 0) in (401, 403, 404) for each in responses)
        cause = "it does not exist, or needs a login" if refused else "the hub cannot be reached"
        if constants.HF_HUB_OFFLINE:
            cause += " while HF_HUB_OFFLINE is set"
        raise NotFetched(
            f"{name} is not on this disk, and its {file} cannot be fetched from Hugging Face: "
            f"{cause}. Check the name, or download the model elsewhere and give its folder."
        ) from error


def _ask_for(name: str, file: str) -> None:
    """Raise the hub's error for a file, or `TimeoutError` if the hub is silent for seconds.

    Behind a firewall that drops packets, the client's own download would retry for minutes. Its
    timeouts do not cover the lookup of the hub's address either, so the request has a thread.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    answer: Future[object] = Future()

    def ask() -> None:
        try:
            answer.set_result(get_hf_file_metadata(hf_hub_url(name, file)))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    answer.result(_ANSWER_SECONDS)


def _is_local(error: Exception) -> bool:
    """Whether a download failed on the local disk. Network errors are OSErrors too."""
    if isinstance(error, OSError) and (error.filename or error.errno in _DISK_ERRORS):
        return True
    # The client's Rust downloader, hf_xet, gives the error's number only in its text.
    number = re.search(r"\(os error (\d+)\)", str(error))
    return number is not None and int(number[1]) in (*_DISK_ERRORS, errno.EACCES)


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise UserError(f"{path} is too large to describe a model. Check the folder.")
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path} is missing or is not JSON. Copy the model's whole folder."
        ) from error


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], str]:
    """A file's weights by name in float32, and the text of any training arguments in it.

    In a model's folder, safetensors is preferred to a pickle. A pickle that holds code is refused.
    """
    if path.is_dir():
        files = [path / SAFE_WEIGHTS_FILE, path / PICKLED_WEIGHTS_FILE]
        if not (file := next(filter(Path.is_file, files), None)):
            raise UserError(f"{path} has no {SAFE_WEIGHTS_FILE}. Copy the model's whole folder.")
        path = file
    try:
        if path.suffix.lower() == ".safetensors":
            stored: Any = load_file(path)
        else:
            with torch.serialization.safe_globals(_HARMLESS):
                stored = torch.load(path, map_location="cpu", weights_only=True)
        arguments = str(stored.get("args", ""))
        for entry in _NETWORK_ENTRIES:
            if isinstance(stored.get(entry), dict):
                stored = stored[entry]
        tensors = {str(name): t.float() for name, t in stored.items() if isinstance(t, Tensor)}
        return tensors, arguments
    except (
        SafetensorError,
        pickle.UnpicklingError,
        OSError,
        EOFError,
        RuntimeError,
        AttributeError,
        LookupError,
        ValueError,
    ) as error:
        raise UserError(
            f"{path} is not a model, is damaged, or holds pickled code, which is never run. "
            "Give a run folder, or a model's weights alone, saved with safetensors."
        ) from error
