"""The check of the pictures that a user's program hands to a model."""

import torch
from torch import Tensor

from medosjepa.core.errors import UserError

_OVERSHOOT = 0.25  # beyond [0, 1]; a bicubic resize rings by nearly so much at a sharp edge


def checked_pictures(pictures: Tensor) -> Tensor:
    """The same pictures, once they prove to be (B, 3, H, W) floats in [0, 1].

    Float64, which NumPy's `frame / 255` gives, becomes the weights' float32.

    Other values would give wrong answers without an error. Reading them waits for a GPU, so a
    training step must not call this.
    """
    if not isinstance(pictures, Tensor):
        raise UserError(f"Pictures must be a torch tensor, not {type(pictures).__name__}.")
    if torch.jit.is_tracing() or torch.compiler.is_compiling():  # there are no values to read
        return pictures
    if pictures.ndim != 4 or pictures.shape[1] != 3:
        raise UserError(
            f"Pictures must be RGB, shaped (B, 3, H, W), and these are {tuple(pictures.shape)}. "
            "For a frame (H, W, 3), give frame.permute(2, 0, 1)[None] / 255."
        )
    if not pictures.is_floating_point():
        raise UserError(f"Pictures must be floats in [0, 1], not {pictures.dtype}. Divide by 255.")
    if pictures.numel():
        low, high = torch.stack(pictures.detach().aminmax()).tolist()
        if not -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
            raise UserError(
                f"A frame's values must be finite and in [0, 1], and these run from {low:.3g} to "
                f"{high:.3g}. Divide 8-bit values by 255, and leave normalising to the model."
            )
    return pictures.float() if pictures.dtype == torch.float64 else pictures
