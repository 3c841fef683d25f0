"""The short model card that goes with every export."""

from medosjepa.core.model_card import ModelCard
from medosjepa.core.settings.medos import Vocabulary
from medosjepa.core.text import counted, printable

# By the start of a public model's name, as its authors state it.
_LICENCES = {
    "facebook/dinov2": "Apache-2.0",
    "facebook/dinov3": "the DINOv3 License",
    "facebook/dino-": "Apache-2.0",
    "google/vit-": "Apache-2.0",
}


def export_card(card: ModelCard, title: str, usage: str, with_classes: bool) -> bytes:
    """Markdown, without any file's name. `usage` describes the inputs and the outputs."""
    config = card.model
    has_vit = not card.vocabulary or "picture" not in card.vocabulary.without
    kind = (
        f"A ViT of width {config.width} and depth {config.depth}"
        if has_vit
        else "A model of signals"
    )
    lines = [
        f"# {title}",
        f"{kind}, exported by medosjepa. It is research software, and not a medical device.",
        "## Inputs and outputs",
        usage,
    ]
    if with_classes and card.masks:
        pairs = zip(card.masks.values, card.masks.names, strict=True)
        # Indented, a user's class names stay text.
        lines += ["## Classes, by their values", "\n".join(f"    {v} {name}" for v, name in pairs)]
    if with_classes and card.vocabulary:
        lines += _orders(card.vocabulary)
    lines += ["## Training", _training(card), "## Licence", _licence(card)]
    return ("\n\n".join(lines) + "\n").encode()


def _orders(vocabulary: Vocabulary) -> list[str]:
    """What each place in a streaming model's vectors stands for."""

    def columns(variables: dict[str, tuple[str, ...]]) -> list[str]:
        return [
            f"{name}={each}" if each else name
            for name, own in variables.items()
            for each in own or [""]
        ]

    orders = {
        "signals": columns(vocabulary.signals),
        "vitals": vocabulary.vitals,
        "context": columns(vocabulary.context),
        "step, and next_step before the end": vocabulary.steps
        if "step" in vocabulary.heads
        else (),
        "action": vocabulary.actions if "action" in vocabulary.heads else (),
        "until, in minutes": vocabulary.anticipated,
    }
    lines = []
    for title, names in orders.items():
        if names:
            lines += [
                f"## The order of {title}",
                "\n".join(f"    {n} {printable(each)}" for n, each in enumerate(names)),
            ]
    return lines


def _training(card: ModelCard) -> str:
    text = f"It began as {card.started_from or 'random weights'}"
    text += f", and was taught by {card.taught_by}." if card.taught_by else "."
    if card.video_hashes:
        text += f" It has seen {len(card.video_hashes)} video(s) or patients' sets of pictures."
    if card.mask_pictures:
        text += f" Its classes were learned from {counted(card.mask_pictures, 'labelled picture')}."
    elif card.masks:
        text += " Its instrument masks were learned with no labels."
    if card.public_sets:
        text += f" Its start had seen {', '.join(card.public_sets)}."
    return text


def _licence(card: ModelCard) -> str:
    sentences = []
    for origin in filter(None, (card.started_from, card.taught_by)):
        known = [each for start, each in _LICENCES.items() if origin.lower().startswith(start)]
        terms = f"are under {known[0]}" if known else "have terms that medosjepa does not know"
        sentences.append(f"The weights of {origin} {terms}.")
    return " ".join([*sentences, "The terms of the data that it was trained on apply too."])
