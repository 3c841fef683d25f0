"""The segmenter: a small convolutional decoder on the ViT's patch tokens and the pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from medosjepa.compute.ops import resize
from medosjepa.core.constants import TAPS
from medosjepa.core.model_card import MaskClasses
from medosjepa.core.settings.config import ModelConfig
from medosjepa.mcjepa.encoder import Encoding, SharedEncoder
from medosjepa.segmenter.edges import guided_filter, log_colours

DECODER = "mask_decoder"  # the decoder's name among the modules of a weights file
STRIDE = 4  # input pixels across one pixel of the decoder's output
_FIRST_TAP = 1  # the one before it adds nothing
_TOKEN_WIDTH = 128  # channels
_PIXEL_WIDTH = 32
_DROPOUT = 0.3  # of the tokens' channels


def _conv(
    inputs: int, outputs: int, size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, dilation * (size // 2), dilation)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.ReLU(inplace=True))


class MaskDecoder(nn.Module):
    """The tokens say what is in a patch, and the pixels where in it the outline runs.

    It has no layer that normalises over a picture, since that would make something of an empty one.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, vit_width: int, classes: int) -> None:
        super().__init__()
        channels = (TAPS - _FIRST_TAP) * vit_width
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("scale", torch.ones(channels, 1, 1))
        self.tokens = nn.Sequential(
            _conv(channels, _TOKEN_WIDTH, 1), _conv(_TOKEN_WIDTH, _TOKEN_WIDTH)
        )
        self.narrow = nn.Conv2d(_TOKEN_WIDTH, _PIXEL_WIDTH, 1)
        self.pixels = nn.Sequential(_conv(3, 16, stride=2), _conv(16, _PIXEL_WIDTH, stride=2))
        self.both = nn.Sequential(
            _conv(_PIXEL_WIDTH, _PIXEL_WIDTH), _conv(_PIXEL_WIDTH, _PIXEL_WIDTH, dilation=2)
        )
        self.coarse = nn.Conv2d(_TOKEN_WIDTH, classes, 1)
        self.fine = nn.Conv2d(_PIXEL_WIDTH, classes, 1)
        self.to(memory_format=torch.channels_last)

    def fit_scale(self, tokens: Tensor) -> None:
        """Standardise each channel as in these (B, channels, h, w) tokens."""
        deviation, mean = torch.std_mean(tokens.float(), (0, 2, 3))
        self.mean.copy_(mean[:, None, None])
        self.scale.copy_(1 / (deviation[:, None, None] + 1e-4))

    def standardised(self, tokens: Tensor) -> Tensor:
        return torch.addcmul((-self.mean * self.scale).to(tokens), tokens, self.scale.to(tokens))

    def forward(self, images: Tensor, tokens: Tensor, noise: Tensor | None = None) -> Tensor:
        """The classes' logits, (B, classes, H / STRIDE, W / STRIDE), in float32.

        Args:
            images: (B, 3, H, W), RGB in [0, 1].
            tokens: (B, channels, h, w), from `Segmenter.tokens`.
            noise: (B, channels, 1, 1), uniform in [0, 1]. In training it drops channels.
        """
        tokens = self.standardised(tokens)
        if noise is not None:
            tokens = tokens * ((noise > _DROPOUT) / (1 - _DROPOUT)).to(tokens)
        features = self.tokens(tokens)
        pixels = self.pixels(log_colours(images).contiguous(memory_format=torch.channels_last))
        size = pixels.shape[-2:]
        both = self.both(pixels + resize(self.narrow(features), size))
        return self.fine(both).float() + resize(self.coarse(features).float(), size)


class Segmenter(nn.Module):
    """An encoder with its mask decoder. Calling it turns frames into masks."""

    def __init__(self, config: ModelConfig, encoder: SharedEncoder, classes: MaskClasses) -> None:
        super().__init__()
        self.config = config
        self.classes = classes
        self.encoder = encoder
        self.mask_decoder = MaskDecoder(config.width, len(classes.names))
        # Frames are stretched to 16:9, twice as wide as the ViT's square: 448 x 252 for DINOv2.
        side = config.image_size // config.patch_size
        self.size = (round(side * 9 / 8) * config.patch_size, 2 * config.image_size)  # (H, W)

    @property
    def device(self) -> torch.device:
        return self.mask_decoder.mean.device

    def tokens(self, images: Tensor, encoding: Encoding | None = None) -> Tensor:
        """The deeper taps of (B, 3, H, W) images, one after the other: (B, channels, h, w)."""
        taps = (encoding or self.encoder(images)).taps[_FIRST_TAP:]
        return torch.cat([self.encoder.vit.norm(tap) for tap in taps], 3).permute(0, 3, 1, 2)

    def chances(self, images: Tensor, encoding: Encoding | None = None) -> Tensor:
        """The classes' probabilities, (B, classes, H / STRIDE, W / STRIDE), of images at `size`.

        A caller that has their `encoding` saves the ViT's work.
        """
        return self.mask_decoder(images, self.tokens(images, encoding)).softmax(1)

    def sharpened(self, images: Tensor, chances: Tensor) -> Tensor:
        """The `chances` of these images with their outlines on edges, at twice the resolution."""
        radius = round(self.config.patch_size / STRIDE)
        return guided_filter(F.avg_pool2d(images, STRIDE // 2), chances, radius)

    def forward(self, frames: Tensor) -> Tensor:
        """The masks of frames, each judged alone.

        Args:
            frames: (B, H, W, 3), RGB uint8, at any size.

        Returns:
            (B, H, W) uint8, with each class's value.
        """
        pixels = frames.permute(0, 3, 1, 2) / 255
        images = F.interpolate(pixels, self.size, mode="bilinear", antialias=True)
        indices = likeliest(self.sharpened(images, self.chances(images)), frames.shape[1:3])
        return torch.tensor(self.classes.values, dtype=torch.uint8, device=frames.device)[indices]


def likeliest(chances: Tensor, size: tuple[int, ...]) -> Tensor:
    """The index of the likeliest class, (B, H, W), from (B, classes, h, w) and (H, W)."""
    return F.interpolate(chances, size, mode="bilinear").max(1).indices  # argmax is far slower
