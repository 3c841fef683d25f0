"""The report's views of an encoder's features: salience, patch tokens and nearest neighbours."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medosjepa.compute.ops import resize
from medosjepa.core.indices import evenly_spaced
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.reporting.page import Page
from medosjepa.video.tensors import to_pixels

_PCA_FRAMES = 6  # frames whose patch tokens are shown
_QUERIES = 4  # frames whose nearest neighbours are shown
_NEIGHBOURS = 5  # for each query
_SALIENCE_TINT = (0.2, 1.0, 0.6)  # a green, which no tissue has
_THUMBNAIL_SIZE = 168  # pixels a side, as wide as the page shows a frame


@torch.no_grad()
def add_feature_views(
    page: Page,
    network: MCJEPA,
    frames: Tensor,
    videos: Sequence[int],
    captions: Sequence[str],
    with_salience: bool = False,
) -> None:
    """Adds the sections on salience, patch features and neighbours, if the features are finite.

    Args:
        page: The report.
        network: The model whose encoder is shown.
        frames: (N, 3, S, S), RGB in [0, 1].
        videos: For each frame, a number that identifies its video.
        captions: One for each frame.
        with_salience: Whether the model has a trained salience head.
    """
    device = next(network.parameters()).device
    images = resize(frames.to(device), [network.config.image_size] * 2)
    cls_tokens = torch.cat([network.encode(batch) for batch in images.split(16)]).cpu()
    if not cls_tokens.isfinite().all():
        return
    thumbnails = to_pixels(resize(frames, [_THUMBNAIL_SIZE] * 2))
    shown = evenly_spaced(len(frames), _PCA_FRAMES)
    tokens = network.encoder.patch_tokens(network.encoder(images[shown]))
    if with_salience:
        page.section(
            "Salience",
            "Where the model expects something to move by itself, judged from one still frame. "
            "The rest is dimmed. It learns this from flow alone, and should find the instruments.",
        )
        salience = network.salience_head(tokens).cpu()
        lit = spotlight(resize(frames[shown], [_THUMBNAIL_SIZE] * 2), salience)
        page.frames(zip(to_pixels(lit), (captions[index] for index in shown), strict=True))
    page.section(
        "Patch features",
        "The three principal components of the ViT's patch tokens, as red, green and blue. In a "
        "useful encoder, instruments and kinds of tissue keep their colours from frame to frame.",
    )
    page.frames((thumbnails[index], captions[index]) for index in shown)
    page.frames((colours, "") for colours in principal_colours(tokens.cpu()))

    page.section(
        "Nearest neighbours",
        "Each row has a frame, then the frames of other videos whose CLS tokens are nearest, with "
        "their cosine. Like scenes suggest content; like colours alone do not.",
    )
    if len(set(videos)) < 2:
        page.text("These frames all come from one video, so there is no other to search.")
        return
    similarity = similarity_across_videos(cls_tokens, torch.tensor(videos))
    for query in evenly_spaced(len(frames), _QUERIES):
        cosines, nearest = similarity[query].sort(descending=True)
        row = [(thumbnails[query], captions[query])]
        for cosine, index in zip(
            cosines[:_NEIGHBOURS].tolist(), nearest[:_NEIGHBOURS].tolist(), strict=True
        ):
            if cosine > -torch.inf:  # the query's own video is masked
                row.append((thumbnails[index], f"{cosine:.2f}, {captions[index]}"))
        page.frames(row)


def spotlight(images: Tensor, salience: Tensor) -> Tensor:
    """Images, (B, 3, H, W), dimmed where `salience`, (B, h, w), is low and tinted where it is high.

    All share one scale, so a frame without an instrument stays dark.
    """
    low, high = salience.quantile(torch.tensor([0.5, 0.97]))
    light = resize(((salience - low) / (high - low + 1e-9))[:, None], images.shape[-2:]).clamp(0, 1)
    tint = torch.tensor(_SALIENCE_TINT).view(3, 1, 1)
    return torch.lerp(0.45 * images, torch.lerp(images, tint, 0.4), light)


def principal_colours(tokens: Tensor) -> list[np.ndarray]:
    """The patch tokens' first three principal components, as red, green and blue.

    One PCA is fitted to the whole batch, so a colour means the same in every image.

    Args:
        tokens: (B, h, w, C), on the patch grid.

    Returns:
        B thumbnails, each (size, size, 3) RGB uint8.
    """
    centred = tokens.flatten(0, 2) - tokens.mean((0, 1, 2))
    directions = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -3:].flip(1)
    components = centred @ directions
    low, high = components.quantile(torch.tensor([0.02, 0.98]), 0)
    colours = ((components - low) / (high - low + 1e-9)).view(*tokens.shape[:3], 3)
    return [
        cv2.resize(
            pixels, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_NEAREST_EXACT
        )
        for pixels in to_pixels(colours.permute(0, 3, 1, 2))
    ]


def similarity_across_videos(embeddings: Tensor, videos: Tensor) -> Tensor:
    """The cosine similarity of centred embeddings, between frames of different videos.

    Args:
        embeddings: (N, D).
        videos: (N,), a number that identifies each frame's video.

    Returns:
        (N, N), with minus infinity for two frames of one video.
    """
    unit = F.normalize(embeddings - embeddings.mean(0))
    return (unit @ unit.T).masked_fill(videos[:, None] == videos, -torch.inf)
