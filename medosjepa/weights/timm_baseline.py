"""Any timm model that our encoder cannot hold, run by timm itself as a frozen baseline."""

import inspect
import json
import math
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.models.hiera import Hiera
from timm.models.pit import PoolingVisionTransformer
from torch import Tensor
from torch.optim.swa_utils import update_bn

from medosjepa.core.errors import UserError
from medosjepa.mcjepa.backbone import hash_with_weights
from medosjepa.mcjepa.frozen import FrozenEncoder
from medosjepa.weights import hub
from medosjepa.weights.store import fill

# timm has no error class of its own, and its models check their arguments in all these ways.
_TIMM_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)
# Hiera's last tokens are not in the image's order, and PiT's are its class tokens alone.
_MAP_IS_AN_INTERMEDIATE = (Hiera, PoolingVisionTransformer)
_CALIBRATION_SHAPE = (8, 3, 8, 8)  # random colours, enlarged to the model's size


class TimmBaseline(FrozenEncoder):
    """A timm model with random weights. Its embedding is the pooled feature before the classifier.

    Args:
        folder: It holds the model's config.json.
        name: What messages call the model.
    """

    network: Any

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._published = hub.read_json(folder / hub.CONFIG_FILE)
        self.network = timm.create_model(f"local-dir:{folder.resolve()}", pretrained=False).eval()
        preprocessing = self.network.pretrained_cfg
        channels, *size = preprocessing["input_size"]
        if channels != 3:
            raise UserError(f"{name} takes {channels} channel(s), not RGB. Use another model.")
        # A model that was built for another size may still list that of its original weights.
        size = (self._published.get("model_args") or {}).get("img_size") or size
        self._size = (size, size) if isinstance(size, int) else tuple(size)
        self.image_size = max(self._size)
        self._mean = torch.tensor(preprocessing["mean"]).view(3, 1, 1)
        self._std = torch.tensor(preprocessing["std"]).view(3, 1, 1)

    def embed(self, images: Tensor) -> Tensor:
        features = self.network.forward_features(self._as_input(images))
        pooled = self.network.forward_head(features, pre_logits=True)
        # A model that was published without a classifier may have no pooling either.
        return pooled if pooled.ndim == 2 else self.patch_tokens(images).mean((1, 2))

    def patch_tokens(self, images: Tensor) -> Tensor:
        inputs = self._as_input(images)
        if isinstance(self.network, _MAP_IS_AN_INTERMEDIATE):
            maps: Any = self.network.forward_intermediates(
                inputs, indices=1, intermediates_only=True
            )
            return maps[-1].permute(0, 2, 3, 1)
        features = self.network.forward_features(inputs)
        if not isinstance(features, Tensor):  # a model with several branches, such as CrossViT
            features = features[-1]
        if features.ndim == 3:
            return self._on_grid(features)
        channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        return features if channels_last else features.permute(0, 2, 3, 1)

    def identity(self) -> str:
        settings = [self._published, self._size, self._mean.tolist(), self._std.tolist()]
        return hash_with_weights(json.dumps(settings, sort_keys=True), self.network)

    def untrained(self) -> "TimmBaseline":
        control = TimmBaseline(self._folder, self._name)
        # A new BatchNorm has no statistics, and does not normalise. The features of an EfficientNet
        # then fade to nothing, which any model would beat. So they are measured on random images.
        colours = torch.rand(_CALIBRATION_SHAPE)
        images = F.interpolate(colours, self.image_size, mode="bilinear")
        update_bn([control._as_input(images)], control.network)
        return control

    def _as_input(self, images: Tensor) -> Tensor:
        """The images normalised, and squeezed once more for a model whose input is not square."""
        if images.shape[-2:] != self._size:
            images = F.interpolate(images, self._size, mode="bilinear", antialias=True)
        return (images - self._mean.to(images.device)) / self._std.to(images.device)

    def _on_grid(self, tokens: Tensor) -> Tensor:
        """(B, h, w, channels) from (B, tokens, channels), without the class and register tokens."""
        height, width = self._size
        prefix = getattr(self.network, "num_prefix_tokens", None)
        count = tokens.shape[1] - (prefix or 0)
        rows = math.isqrt(count * height // width)
        columns = rows * width // height
        # Some models have a class token, and do not say so.
        spare = 1 if prefix is None else 0
        if not rows * columns or count - rows * columns > spare:
            raise UserError(
                f"The last {tokens.shape[1]} tokens of {self._name} do not form a grid of patches. "
                "Use another model for masks and patch features."
            )
        return tokens[:, -rows * columns :].unflatten(1, (rows, columns))


def load_baseline(path: Path, name: str) -> TimmBaseline:
    """The model in a timm folder, or in a weights file that lies beside its config.json."""
    tensors, _ = hub.read_checkpoint(path)
    try:
        baseline = TimmBaseline(path if path.is_dir() else path.parent, name)
        fill(baseline.network, _in_todays_layout(tensors, baseline.network), name)
        # A config that does not suit the model is better found now than after decoding the videos.
        with torch.no_grad():
            baseline.embed(torch.zeros(1, 3, baseline.image_size, baseline.image_size))
    except _TIMM_ERRORS as error:
        raise UserError(
            f"timm {timm.__version__} cannot run the model that the files of {name} describe "
            f"({error!r}). Download it again, upgrade timm, or use another model."
        ) from error
    return baseline


def _in_todays_layout(tensors: dict[str, Tensor], network: Any) -> dict[str, Tensor]:
    """Weights that an older timm saved, converted as timm converts them on loading.

    We do not let timm load them, since with `pretrained=True` some models download their parts.
    """
    expected = network.state_dict()
    convert = getattr(inspect.getmodule(network), "checkpoint_filter_fn", None)
    if convert and tensors.keys() != expected.keys():
        tensors = convert(tensors, network)
    counters = {key: t for key, t in expected.items() if key.endswith("num_batches_tracked")}
    return counters | tensors
