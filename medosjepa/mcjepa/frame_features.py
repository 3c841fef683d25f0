"""The motion and content features of a frame: the input of feature fusion (paper, 2.2)."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.cpu_threads import in_pieces
from medosjepa.compute.ops import magnitude, pixel_grid, resize
from medosjepa.mcjepa.encoder import Encoding
from medosjepa.mcjepa.flow.own_motion import fit_camera
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.mcjepa.salience import salience_attention

_MOTION_GRID = 4  # the flow is pooled to this many cells a side
MOTION_FEATURES = 3 * _MOTION_GRID**2  # dx, dy and magnitude in each cell
OWN_MOTION = 6  # dx, dy and magnitude of the instruments, in the left half and in the right
_POOLED_GRID = 5  # without salience, patch tokens are pooled to this many cells a side
KEPT_PATCHES = _POOLED_GRID**2
_CACHED_VALUES = 600_000  # of images, whose flow a CPU core finds within its cache


@dataclass(frozen=True)
class FrameFeatures:
    """The backbone's features of B frames.

    `visual` joins the CLS token (the paper's z_content), the spatial mean of the finest tap (its
    z_motion) and the pooled flow, which the paper does not have. One frame cannot show motion, so
    this package calls the first two "appearance", and only the flow "motion".
    """

    visual: Tensor  # (B, 2 width + MOTION_FEATURES)
    patches: Tensor  # (B, K, width + 3), a few patch tokens, which `split_patches` takes apart
    own_motion: Tensor  # (B, OWN_MOTION), since the previous sample
    tokens: Tensor | None = None  # (B, h, w, width), all patch tokens of the last block
    salience: Tensor | None = None  # (B, h, w), if the backbone has that head

    def __getitem__(self, rows: slice | Tensor) -> "FrameFeatures":
        return replace(
            self, **{k: each[rows] for k, each in vars(self).items() if each is not None}
        )

    def with_motion(self, motion: Tensor, own_motion: Tensor) -> "FrameFeatures":
        """A copy with other pooled flow (B, MOTION_FEATURES) and own motion (B, OWN_MOTION)."""
        visual = torch.cat([appearance_of(self.visual), motion], 1)
        return replace(self, visual=visual, own_motion=own_motion)


def appearance_of(visual: Tensor) -> Tensor:
    """The appearance columns (..., 2 width) of `FrameFeatures.visual`: all but the pooled flow."""
    return visual[..., :-MOTION_FEATURES]


def motion_of(visual: Tensor) -> Tensor:
    """The pooled flow's columns (..., MOTION_FEATURES) of `FrameFeatures.visual`."""
    return visual[..., -MOTION_FEATURES:]


def split_patches(patches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of `FrameFeatures.patches`.

    Returns:
        The tokens (B, K, width), their places (B, K, 2) as in `grid_places`, and the logarithms
        (B, K) of the attention that salience gives them.
    """
    return patches[..., :-3], patches[..., -3:-1], patches[..., -1]


def grid_places(tokens: Tensor) -> Tensor:
    """The centres (1, h * w, 2) of the patches of (B, h, w, C): x and y, from -0.5 to 0.5."""
    height, width = tokens.shape[1:3]
    x, y = pixel_grid(height, width, tokens.device)[0].flatten(1)
    return torch.stack([(x + 0.5) / width, (y + 0.5) / height], 1)[None] - 0.5


def frame_features(
    backbone: MCJEPA,
    images: Tensor,
    follows: Tensor | None = None,
    lag: int = 1,
    encoding: Encoding | None = None,
) -> FrameFeatures:
    """The features of each image, with its flow from the image `lag` places before it.

    Args:
        images: (B, 3, H, W), RGB in [0, 1].
        follows: (B,) bool, true where an image is the sample right after that one.
        encoding: of the images, if the caller has it already.

    Returns:
        The features of all B images. Motion is zero where `follows` is false, and everywhere if
        `follows` is None or the backbone has no flow head. It carries no gradient.
    """
    encoding = encoding or backbone.encoder(images)
    tokens = backbone.encoder.patch_tokens(encoding)
    salience = backbone.salience_head(tokens) if backbone.config.salience else None
    motion = torch.zeros(len(images), MOTION_FEATURES, device=images.device)
    own_motion = torch.zeros(len(images), OWN_MOTION, device=images.device)
    if follows is not None and backbone.config.flow_width and len(images) > lag:
        taps = encoding.taps

        def flow_of(pairs: slice) -> Tensor:
            first, end, _ = pairs.indices(len(images) - lag)
            rows = slice(first, end + lag)
            target_index = torch.arange(lag, end + lag - first, device=images.device)
            own_taps = [tap[rows] for tap in taps]
            return backbone.motion(images[rows], target_index, 2, taps=own_taps).refined_flows[-1]

        with torch.no_grad():
            flow = in_pieces(flow_of, images[lag:], max(_CACHED_VALUES, images[:lag].numel()))
            percent = 100 * flow / flow.shape[-1]  # of the image's width
            pooled = F.adaptive_avg_pool2d(_with_magnitude(percent), _MOTION_GRID)
            own = _instruments_motion(percent, None if salience is None else salience[:-lag])
        motion[lag:] = _compressed(pooled) * follows[lag:, None]
        own_motion[lag:] = _compressed(own) * follows[lag:, None]
    visual = torch.cat([encoding.cls.float(), encoding.taps[0].float().mean((1, 2)), motion], 1)
    patches = _kept_patches(tokens.float(), salience)
    return FrameFeatures(visual, patches, own_motion, tokens, salience)


def _with_magnitude(flow: Tensor) -> Tensor:
    return torch.cat([flow, magnitude(flow)], 1)


def _compressed(pooled: Tensor) -> Tensor:
    """Flow in percent, flattened. One swing of the camera must not outweigh all small movements."""
    return (4 * pooled).asinh().flatten(1)


def _instruments_motion(flow: Tensor, salience: Tensor | None) -> Tensor:
    """The flow (B, 2, H, W) less the camera's, averaged by salience in each half: (B, 3, 1, 2)."""
    small = resize(flow.float(), (32, 32))
    weights = torch.ones_like(small[:, :1])
    own = _with_magnitude(fit_camera(small, weights)[1])
    if salience is not None:
        weights = resize(salience_attention(salience)[:, None], (32, 32))
    return F.adaptive_avg_pool2d(own * weights, (1, 2)) / weights.mean((2, 3), keepdim=True)


def _kept_patches(tokens: Tensor, salience: Tensor | None) -> Tensor:
    """`FrameFeatures.patches`: the most salient of (B, h, w, width), or else a coarse grid."""
    if salience is None:
        tokens = F.adaptive_avg_pool2d(tokens.permute(0, 3, 1, 2), _POOLED_GRID).permute(0, 2, 3, 1)
        log_attention = torch.zeros_like(tokens[..., 0]).flatten(1)
    else:
        log_attention = salience_attention(salience).flatten(1).clamp_min(1e-12).log()
    places = grid_places(tokens).expand(len(tokens), -1, -1)
    patches = torch.cat([tokens.flatten(1, 2), places, log_attention[..., None]], 2)
    if patches.shape[1] <= KEPT_PATCHES:
        return patches
    return patches.take_along_dim(log_attention.topk(KEPT_PATCHES).indices[..., None], 1)
