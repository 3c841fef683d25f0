"""The models in the package, as sources of weights for others."""

from medosjepa.core.errors import UserError
from medosjepa.formats.cards import FIRST_STARTER
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.weights.store import STARTER, load


def load_starter(name: str = STARTER) -> MCJEPA:
    starter = load(name)
    assert isinstance(starter, MCJEPA)
    return starter


def take_starters_refiner(model: MCJEPA) -> None:
    """Copy a starter's refiner into `model`. It reads no token, so it works with any ViT."""
    starter = load_starter(STARTER if model.config.global_matching else FIRST_STARTER)
    width = starter.config.refiner_width
    if not model.config.flow_width or model.config.refiner_width != width:
        raise UserError(
            f"refiner.start=starter needs a flow head and a model.refiner_width of {width}. "
            "Leave one of those settings out."
        )
    model.refiner.load_state_dict(starter.refiner.state_dict())
