"""A pretraining run's settings: its preset, and the recipe that its start and teacher choose."""

import math
from dataclasses import replace
from typing import Any

from medosjepa.core.errors import UserError
from medosjepa.core.settings.config import ModelConfig
from medosjepa.core.settings.loading import flatten
from medosjepa.core.settings.presets import Layer, Preset, read_recipe
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.core.storage.files import StrPath

# The user may set these to other values than the starting model's: no weight's shape follows them.
_OVERRIDABLE = ("image_size", "heads", "mean", "std", "norm_eps", "antialias_positions")
_MIN_IMAGE_SIDE = 32  # in pixels, of a flow crop or a view
# Of the start's image size. It halves a frame's cost; at less, small instruments are lost.
_MIN_SCENE_SHARE = 0.75


def recipe_config(
    preset: Preset | StrPath,
    *overrides: Layer,
    start: ModelConfig | None = None,
    teacher: ModelConfig | None = None,
    guard_start: bool = True,
) -> PretrainConfig:
    """The settings of a run.

    `Preset.resolve` says which of them win.

    Args:
        start: the config of the model that `--init` names. The run takes its ViT's shape.
        teacher: the config of the model that `--teacher` names.
        guard_start: whether `start` has knowledge to keep, so that an `adapt` recipe applies.

    Raises:
        UserError: if a setting contradicts the starting weights or the teacher.
    """
    if not isinstance(preset, Preset):
        preset = Preset.read(preset, PretrainConfig)
    implied: list[Layer] = []
    if start:
        matches_globally = start.global_matching or not start.flow_width
        if matches_globally and preset.without_matching:
            preset = replace(preset, recipe={}, without_matching={})
        implied.append(_shape_of(start, preset.size_alone().resolve(PretrainConfig)))
    if recipe := _recipe_name(start is not None and guard_start, teacher is not None):
        preset = replace(preset, recipe={})
        implied.append(read_recipe(recipe))
    if teacher:
        implied.append({"data.frame_size": teacher.image_size})
    config = preset.resolve(PretrainConfig, *overrides, implied=implied)
    if start:
        implied.append(_for_new_heads(config, start, teacher is not None))
        if recipe == "adapt":
            implied.append(_scene_size(config.model, start, preset))
        config = preset.resolve(PretrainConfig, *overrides, implied=implied)
        _check_shape(config.model, start)
    if teacher:
        _check_teacher(config, teacher)
    else:
        _check_without_teacher(config, has_start=start is not None)
    return config


def _recipe_name(adapts: bool, has_teacher: bool) -> str | None:
    """The recipe that takes the place of the size's own, if any."""
    if has_teacher:
        return "adapt-and-distil" if adapts else "distil"
    return "adapt" if adapts else None


def _for_new_heads(config: PretrainConfig, start: ModelConfig, has_teacher: bool) -> Layer:
    """The settings that depend on which heads the run adds to its starting model."""
    settings: dict[str, Any] = {}
    has_new_head = _missing_heads(start) and (config.loss.flow or config.loss.content)
    if not (has_teacher or has_new_head):  # the ViT is frozen only to let new heads catch up
        settings["adapt.frozen_share"] = 0
    model = config.model
    has_new_refiner = model.flow_width and model.global_matching and not start.flow_width
    is_starters_size = model.refiner_width == ModelConfig().refiner_width
    # A starter is trained on generated scenes, and must not inherit an earlier starter's refiner.
    if has_new_refiner and is_starters_size and not config.data.generated:
        settings["refiner.start"] = "starter"
    return settings


def _scene_size(model: ModelConfig, start: ModelConfig, preset: Preset) -> Layer:
    """Smaller whole frames for a preset of smaller images, so that it can afford every block."""
    if model.image_size != start.image_size:  # the user wants to train at this size
        return {}
    presets_side = preset.size_alone().resolve(PretrainConfig).model.image_size
    side = min(max(presets_side, _MIN_SCENE_SHARE * model.image_size), model.image_size)
    return {"data.scene_size": _whole_patches(side, model.patch_size)}


def _whole_patches(side: float, patch_size: int) -> int:
    return max(round(side / patch_size), math.ceil(_MIN_IMAGE_SIDE / patch_size)) * patch_size


def _missing_heads(start: ModelConfig) -> list[str]:
    """The model settings of the heads that `start` lacks. The preset gives them."""
    names = [] if start.flow_width else ["flow_width", "refiner_width", "global_matching"]
    return names + [name for name in ("projector_width", "salience") if not getattr(start, name)]


def _grid(model: ModelConfig) -> int:
    return model.position_grid or model.image_size // model.patch_size


def _fixed_shape(start: ModelConfig) -> dict[str, Any]:
    return start.model_dump(exclude=set(_missing_heads(start))) | {"position_grid": _grid(start)}


def _shape_of(start: ModelConfig, base: PretrainConfig) -> Layer:
    """The starting model's shape, and the preset's image sizes in whole patches of it."""
    return {
        "model": base.model.model_dump() | _fixed_shape(start),
        "data.crop_size": _whole_patches(min(base.crop_size, start.image_size), start.patch_size),
        "data.view_size": _whole_patches(base.data.view_size, start.patch_size),
    }


def _check_shape(model: ModelConfig, start: ModelConfig) -> None:
    chosen = flatten(model.model_dump()) | {"position_grid": _grid(model)}
    for name, value in _fixed_shape(start).items():
        keeps_first_blocks = name == "depth" and model.depth < value
        if name not in _OVERRIDABLE and chosen[name] != value and not keeps_first_blocks:
            raise UserError(
                f"model.{name} is set to {chosen[name]}, and the model that --init names has "
                f"{value}. Leave that setting out."
            )


def _check_without_teacher(config: PretrainConfig, has_start: bool) -> None:
    if config.has_teacher and not has_start:
        raise UserError(
            "loss.focus, loss.gram and loss.distil need a teacher. Give --init or --teacher."
        )
    if config.loss.distil:
        raise UserError(
            "loss.distil needs a --teacher. With --init alone, loss.gram holds the ViT near its "
            "start. Leave loss.distil out."
        )
    if config.frame_size != config.model.image_size:
        raise UserError("data.frame_size is the size at which a --teacher sees frames. Give one.")
    is_ever_frozen = config.adapt.frozen_share or config.adapt.trained_blocks == 0
    if is_ever_frozen and not (config.loss.flow or config.loss.content):
        raise UserError(
            "With loss.flow and loss.content at 0 only the ViT learns, so it cannot be frozen. "
            "Leave out adapt.frozen_share and adapt.trained_blocks."
        )


def _check_teacher(config: PretrainConfig, teacher: ModelConfig) -> None:
    if not config.has_teacher:
        raise UserError(
            "--teacher needs videos, data.views=salient, and loss.focus or loss.distil above 0. "
            "Take what says otherwise out of --set and your preset file."
        )
    if config.loss.gram:
        raise UserError("With --teacher, loss.distil takes the place of loss.gram. Leave that out.")
    if config.frame_size % teacher.patch_size:
        raise UserError(
            f"data.frame_size {config.frame_size} must be a multiple of the teacher's patch size, "
            f"{teacher.patch_size}."
        )
