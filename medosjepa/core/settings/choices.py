"""The flags that take one of a few words. They are checked here, without waiting for torch."""

import re

from medosjepa.core.errors import UserError
from medosjepa.core.settings.config import QUALITIES

CHOICES: dict[str, tuple[str, ...]] = {
    "--features": ("cls", "patch-mean", "patches", "salience", "fused"),
    "export --format": ("timm", "onnx"),
    "segment --format": ("png", "coco", "cvat"),
    "--quality": QUALITIES,
    "--save-as": ("flo", "png", "npy"),
}


def choice(flag: str, value: str) -> str:
    """The word that `value` is, in any letter case. `flag` is a key of CHOICES."""
    word = value.lower().replace("_", "-").removeprefix(".")
    if word not in CHOICES[flag]:
        *others, last = CHOICES[flag]
        raise UserError(f"Unknown {flag.split()[-1]} '{value}'. Use {', '.join(others)} or {last}.")
    return word


def device_choice(name: str | None) -> str:
    """`--device` as auto, cpu, cuda or cuda:N."""
    word = (name or "auto").strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,9})?", word):
        raise UserError(f"Unknown device '{word}'. Use cpu, cuda or cuda:N.")
    return word
