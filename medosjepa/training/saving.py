"""Writing a run's weights: a safetensors file with a JSON model card in its header."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import nn

from medosjepa.core.model_card import HEADER_KEY, ModelCard
from medosjepa.core.storage.files import write_atomically


def save_weights(path: Path, model: nn.Module, card: ModelCard) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    # safetensors' own save_file would make the file unreadable to other users.
    write_atomically(path, safetensors.torch.save(tensors, {HEADER_KEY: card.model_dump_json()}))


def read_header(path: Path) -> dict[str, Any]:
    """The card of one of our weights files, as it was stored."""
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {})[HEADER_KEY])


def mark_finished(path: Path) -> None:
    """Record in a weights file that its run has ended in order."""
    header = read_header(path)
    if header.get("unfinished"):
        metadata = {HEADER_KEY: json.dumps(header | {"unfinished": False})}
        write_atomically(path, safetensors.torch.save(safetensors.torch.load_file(path), metadata))


def is_our_file(path: Path) -> bool:
    """Whether `path` is a safetensors file with a model card."""
    try:
        with safe_open(path, "pt") as file:
            return HEADER_KEY in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False
