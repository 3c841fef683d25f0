"""Presets, and the one order in which a run's settings are merged.

A preset file with a `recipe:` line is a size, as all packaged ones are: shapes, the batch, and the
name of its recipe for random weights. A run may fit a size to its GPU and to its starting model.
Any other file holds the user's own settings, which are used as they are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any, Self

from medosjepa.core.errors import UserError
from medosjepa.core.settings.config import TrainingConfig
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.loading import Config, build_config, flatten, read_settings
from medosjepa.core.storage.files import StrPath

PRESETS = ("mini", "tiny", "small", "base", "starter")
_RECIPES_FOR_RANDOM_WEIGHTS = ("scratch", "short")

Layer = Mapping[str, Any]  # settings, by nested or dotted keys


@dataclass(frozen=True)
class Preset:
    """What `--preset` gives to one phase of training. Later fields override earlier ones."""

    recipe: Layer = field(default_factory=dict)  # the one that the size names
    size: Layer = field(default_factory=dict)
    without_matching: Layer = field(default_factory=dict)  # the size's section of that name
    own: Layer = field(default_factory=dict)  # the user's own settings

    @classmethod
    def read(cls, preset: StrPath, kind: type[TrainingConfig]) -> Self:
        """Read a packaged preset or a file, for the phase whose settings are of class `kind`.

        Fine-tuning takes the `finetune` section, or the whole of a user's file that has none.
        """
        settings = _read_named(preset)
        is_size = "recipe" in settings
        if kind is FinetuneConfig:
            if is_size:
                return cls(size=_pop_section(settings, "finetune", preset))
            has_section = "finetune" in settings
            return cls(own=_pop_section(settings, "finetune", preset) if has_section else settings)
        settings.pop("finetune", None)
        if not is_size:
            return cls(own=settings)
        recipe = str(settings.pop("recipe")).lower()
        if recipe not in _RECIPES_FOR_RANDOM_WEIGHTS:
            raise UserError(
                f"recipe in {preset} must be {' or '.join(_RECIPES_FOR_RANDOM_WEIGHTS)}. "
                "--init and --teacher choose their own."
            )
        without_matching = _pop_section(settings, "without_matching", preset)
        return cls(read_recipe(recipe), settings, without_matching)

    def resolve(
        self, kind: type[Config], *overrides: Layer, implied: Sequence[Layer] = ()
    ) -> Config:
        """Merge the settings of a run into a validated config.

        Args:
            overrides: a resumed run's stored settings, `--set` and the flags. They win over all.
            implied: what `--init` and `--teacher` call for. It wins over a size, but not over the
                user's own file.
        """
        layers = (self.recipe, self.size, self.without_matching, *implied, self.own, *overrides)
        return build_config(kind, *layers)

    def size_alone(self) -> Self:
        """The preset without the user's own settings. A file of those then gives the defaults."""
        return replace(self, own={})

    def user_keys(self, overrides: Layer) -> set[str]:
        """The settings that the user gave, by flags or in their own file. A run never fits them."""
        return {*flatten(self.own), *flatten(overrides)}


def read_recipe(name: str) -> dict[str, Any]:
    """The settings of a packaged recipe."""
    return _read_packaged(f"recipes/{name}.yaml")


def _read_packaged(file: str) -> dict[str, Any]:
    with resources.as_file(resources.files("medosjepa.presets") / file) as path:
        return read_settings(path)


def _read_named(preset: StrPath) -> dict[str, Any]:
    name = str(preset).lower()
    if name in PRESETS:
        return _read_packaged(f"{name}.yaml")
    if Path(preset).is_file():
        return read_settings(Path(preset))
    raise UserError(f"Unknown preset '{preset}'. Use {', '.join(PRESETS)} or a YAML file.")


def _pop_section(settings: dict[str, Any], name: str, preset: StrPath) -> dict[str, Any]:
    section = settings.pop(name, None) or {}
    if not isinstance(section, dict):
        raise UserError(f"{name} in {preset} must be followed by indented settings.")
    return section
