"""All that `probe` and `encode` need of a model, and our own ViT seen that way."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from medosjepa.mcjepa.backbone import weights_hash
from medosjepa.mcjepa.model import MCJEPA


class FrozenEncoder(ABC):
    """A model that turns images into features. It normalises the images itself."""

    network: nn.Module  # `network.to(device)` moves the encoder
    image_size: int  # the side of the square to which frames are squeezed, in pixels

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @abstractmethod
    def embed(self, images: Tensor) -> Tensor:
        """(B, width) embeddings of (B, 3, image_size, image_size) images, RGB in [0, 1]."""

    @abstractmethod
    def patch_tokens(self, images: Tensor) -> Tensor:
        """The (B, h, w, channels) last feature map of the images that `embed` takes."""

    @abstractmethod
    def identity(self) -> str:
        """A hash of the settings and weights, for cache keys."""

    @abstractmethod
    def untrained(self) -> "FrozenEncoder":
        """The same architecture on the CPU, with weights drawn from torch's global generator."""


class FrozenViT(FrozenEncoder):
    """The shared encoder of an MC-JEPA. Its embedding is the CLS token."""

    network: MCJEPA

    def __init__(self, network: MCJEPA) -> None:
        self.network = network
        self.image_size = network.config.image_size

    def embed(self, images: Tensor) -> Tensor:
        return self.network.encoder.cls(images)

    def patch_tokens(self, images: Tensor) -> Tensor:
        return self.network.encoder.patch_tokens(self.network.encoder(images))

    def identity(self) -> str:
        return weights_hash(self.network)

    def untrained(self) -> "FrozenViT":
        return FrozenViT(MCJEPA(self.network.config.without_heads()).eval())
