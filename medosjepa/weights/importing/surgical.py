"""The normalisation and training sets of public surgical weights, which their files lack."""

import re
from dataclasses import dataclass
from pathlib import Path

# The file to fetch, for hub repositories that are in neither timm's layout nor transformers'.
HUB_FILES = {"egeozsoy/endovit": "pytorch_model.bin"}
# Names that training code gives any model's file, such as MAE's checkpoint-14.pth.
_NAMELESS_FILE = re.compile(r"(pytorch|model|checkpoint|weights|teacher|best|last|pth|[-_.\d])+")


@dataclass(frozen=True)
class PublicWeights:
    """The defaults are what is assumed of weights that are not recognised."""

    name: str = ""
    pattern: str = ""  # finds them in a name, in any letter case
    sets: tuple[str, ...] = ()  # the public datasets that they were trained on
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)  # this and the next are ImageNet's
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    rotary_image_size: int = 256  # pixels. Learned positions show the size, and rotary ones do not


_IN_BOTH = ("Cholec80", "DSAD", "ESAD", "GLENDA", "hSDB", "LapGyn4", "PSI-AVA")
_KNOWN = (
    # Batić et al., arXiv:2303.17636. Its pretraining set is called Endo700k.
    PublicWeights(
        "EndoViT",
        "endo.?vit|endo700k",
        (*_IN_BOTH, "HeiCo", "SurgicalActions160"),
        mean=(0.3464, 0.2280, 0.2228),
        std=(0.2520, 0.2128, 0.2093),
    ),
    # Jaspers et al., arXiv:2501.09436, and de Jong et al.'s DINO models on the same data.
    PublicWeights(
        "SurgeNet",
        "surge.?net",
        (*_IN_BOTH, "HeiChole", "MultiBypass140", "SurgToolLoc2022"),
        rotary_image_size=336,
    ),
)


def recognise(path: Path, arguments: str = "") -> PublicWeights:
    """The known weights that a file or folder is named after, or else the defaults.

    Args:
        arguments: The text of the training arguments that a checkpoint holds.
    """
    path = path.absolute()
    if path.is_file() and _NAMELESS_FILE.fullmatch(path.stem.lower()):
        path = path.parent
    if path.parent.name == "snapshots":  # the hub's cache has REPOSITORY/snapshots/REVISION/
        path = path.parents[1]
    for text in (path.name, arguments):
        for known in _KNOWN:
            if re.search(known.pattern, text, re.IGNORECASE):
                return known
    return PublicWeights()
