"""A pretraining run's settings: the preset, and what `--init` and `--teacher` lay over it."""

import math
from collections.abc import Mapping
from typing import Any

from medosjepa.core.errors import UserError
from medosjepa.core.settings.config import ModelConfig
from medosjepa.core.settings.loading import (
    PRESETS,
    build_config,
    flatten,
    read_packaged,
    read_preset,
)
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.core.storage.files import StrPath

Layer = Mapping[str, Any]  # settings, by nested or dotted keys

# The user may set these to other values than the starting model's: no weight's shape follows them.
_OVERRIDABLE = ("image_size", "heads", "mean", "std", "norm_eps", "antialias_positions")
_ANCHOR_WITHOUT_TEACHER = 10
_MIN_IMAGE_SIDE = 32  # in pixels, of a flow crop or a view


def recipe_config(
    preset: StrPath,
    *overrides: Layer,
    start: ModelConfig | None = None,
    teacher: ModelConfig | None = None,
    guard_start: bool = True,
) -> PretrainConfig:
    """The settings of a run.

    What `start` and `teacher` imply wins over a packaged preset. A preset file of the user's own
    wins over that, and `overrides` win over all.

    Args:
        start: the config of the model that `--init` names. The run takes its ViT's shape.
        teacher: the config of the model that `--teacher` names.
        guard_start: whether `presets/adapt.yaml` applies to `start`.

    Raises:
        UserError: if a setting contradicts the starting weights or the teacher.
    """
    is_packaged = str(preset).lower() in PRESETS
    # All that `tiny` adds to the defaults is for a ViT whose tokens are not worth matching.
    has_matching = start and (start.global_matching or not start.flow_width)
    own = {} if has_matching and str(preset).lower() == "tiny" else read_preset(preset)

    def build(*derived: Layer) -> PretrainConfig:
        layers = [own, *derived] if is_packaged else [*derived, own]
        return build_config(PretrainConfig, *layers, *overrides)

    derived: list[Layer] = []
    if start:
        derived += [
            _shape_of(start, build_config(PretrainConfig, own if is_packaged else {})),
            read_packaged("adapt") if guard_start else {},
        ]
    if teacher:
        derived += [read_packaged("distil"), {"data.frame_size": teacher.image_size}]
    config = build(*derived)
    if start:
        has_new_head = _missing_heads(start) and (config.loss.flow or config.loss.content)
        if not (teacher or has_new_head):  # the ViT has nothing to wait for
            derived.append({"adapt.frozen_share": 0})
        model = config.model
        has_new_refiner = model.flow_width and model.global_matching and not start.flow_width
        is_starters_size = model.refiner_width == ModelConfig().refiner_width
        # Generated scenes are what a starter is made from, so they get no earlier one's refiner.
        if has_new_refiner and is_starters_size and not config.data.generated:
            derived.append({"refiner.start": "starter"})
        if guard_start and not config.uses_whole_frames:  # no teacher holds it near its start
            derived.append({"adapt.anchor": _ANCHOR_WITHOUT_TEACHER})
        config = build(*derived)
        _check_shape(config.model, start)
    if teacher:
        _check_teacher(config, teacher)
    else:
        _check_without_teacher(config, has_start=start is not None)
    return config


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

    def whole_patches(side: int) -> int:
        min_patches = math.ceil(_MIN_IMAGE_SIDE / start.patch_size)
        return max(round(side / start.patch_size), min_patches) * start.patch_size

    return {
        "model": base.model.model_dump() | _fixed_shape(start),
        "data.crop_size": whole_patches(min(base.crop_size, start.image_size)),
        "data.view_size": whole_patches(base.data.view_size),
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
        raise UserError("loss.focus and loss.distil need a teacher. Give --init or --teacher.")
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
    if config.frame_size % teacher.patch_size:
        raise UserError(
            f"data.frame_size {config.frame_size} must be a multiple of the teacher's patch size, "
            f"{teacher.patch_size}."
        )
