"""Writing a run's weights: a safetensors file with a JSON model card in its header."""

from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import nn

from medosjepa.core.model_card import (
    HEADER_KEY,
    ModelCard,
)
from medosjepa.core.storage.files import write_atomically


def save_weights(path: Path, model: nn.Module, card: ModelCard) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    # safetensors' own save_file would make the file unreadable to other users.
    write_atomically(path, safetensors.torch.save(tensors, {HEADER_KEY: card.model_dump_json()}))


def is_our_file(path: Path) -> bool:
    """Whether `path` is a safetensors file with a model card."""
    try:
        with safe_open(path, "pt") as file:
            return HEADER_KEY in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False
