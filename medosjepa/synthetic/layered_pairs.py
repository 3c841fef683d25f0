"""Generated pairs with exact flow and occlusion, composited from independently moving layers.

A layer is laid out on the second image, and the first image samples it where its flow points.
Tensors with a leading 2 hold the first image and then the second.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from medosjepa.compute.augment import colour_jitter
from medosjepa.compute.ops import box_blur, in_bounds_mask, magnitude, pixel_grid, sample_at, warp
from medosjepa.compute.rng import BatchRNG
from medosjepa.synthetic.degradations import degrade
from medosjepa.synthetic.fields import smooth_field
from medosjepa.synthetic.long_gaps import LongGaps
from medosjepa.synthetic.rotation import rotate_axes
from medosjepa.synthetic.warped_pairs import KnownPairs

# The probability that each layer is present. A scene's crowding scales the first two lists.
_ORGAN_PROBABILITIES = (0.5, 0.35)
_INSTRUMENT_PROBABILITIES = (1.0, 0.6, 0.3)
_SURROUND_PROBABILITY = 0.15
# For each deformation: knots across the image, the largest shift as a fraction of the image's
# side, and the probability that it applies.
_DEFORMATIONS = ((2, 0.06, 0.8), (4, 0.025, 0.55), (8, 0.008, 0.2))


def scene_pairs(
    batch_rng: BatchRNG,
    textures: Callable[[], Tensor],
    count: int,
    size: int,
    max_jump: float,
    jump_share: float = 0.0,
) -> KnownPairs:
    """The pairs that `stacked_layers` makes from these arguments, with a camera's degradations."""
    clean = stacked_layers(batch_rng, textures, count, size, max_jump, jump_share)
    first, second = degrade(batch_rng, torch.stack([clean.first, clean.second]), clean.flow)
    return clean._replace(first=first, second=second)


def stacked_layers(
    batch_rng: BatchRNG,
    textures: Callable[[], Tensor],
    count: int,
    size: int,
    max_jump: float,
    jump_share: float = 0.0,
) -> KnownPairs:
    """Clean pairs of tissue, organs, instruments and the scope's surround, from back to front.

    Args:
        batch_rng: The source of every random draw.
        textures: Returns square textures, (B, 3, T, T) in [0, 1]. Each textured layer calls it.
        count: The number of pairs, B.
        size: The side of their images, S, in pixels.
        max_jump: The camera's largest jump along each axis, as a fraction of `size`.
        jump_share: The fraction of pairs with a long gap, in which instruments jump.

    Returns:
        B pairs of S x S pixels, whose `mask` is 1 everywhere.
    """
    sampler = _LayerSampler(batch_rng, count, size, max_jump, jump_share)
    flow = sampler.camera_flow + sampler.deformation()
    images = sampler.paint(textures(), sampler.positions(flow))
    layers = [sampler.organ(textures(), p) for p in _ORGAN_PROBABILITIES]
    layers += [sampler.instrument(textures(), p) for p in _INSTRUMENT_PROBABILITIES]
    layers.append(sampler.surround())

    layer_ids = torch.zeros_like(images[:, :, :1])  # the front layer at each pixel; tissue is 0
    for layer_id, layer in enumerate(layers, 1):
        images = torch.lerp(images * layer.shading, layer.colour, layer.alpha)
        layer_ids = torch.where(layer.alpha > 0.5, layer_id, layer_ids)
        flow = torch.where(layer.alpha[0] > 0.5, layer.flow, flow)

    # A pixel is occluded if another layer is in front at the place where it lands.
    same_layer = warp(layer_ids[1], flow.round()).round() == layer_ids[0]
    visible = same_layer * in_bounds_mask(flow)
    return KnownPairs(images[0], images[1], flow, torch.ones_like(layer_ids[0]), visible)


@dataclass(frozen=True)
class _Layer:
    flow: Tensor  # (B, 2, S, S), in pixels
    colour: Tensor  # (2, B, 3, S, S), or a shape that broadcasts to it
    alpha: Tensor  # (2, B, 1, S, S), its opacity from 0 to 1
    shading: Tensor | float = 1.0  # the factor by which its shadow darkens the layers behind


class _LayerSampler:
    """Draws the layers of a batch of scenes. A scene's layers share its camera motion and speed.

    Positions are (x, y) in pixels from the image's centre. A shape is given by its signed
    distance: how many pixels inside the outline a position lies.
    """

    def __init__(
        self, batch_rng: BatchRNG, count: int, size: int, max_jump: float, jump_share: float
    ) -> None:
        self._gaps = LongGaps(batch_rng, count, size, jump_share)
        self._batch_rng = batch_rng
        self._count = count
        self._size = size
        self._grid = pixel_grid(size, size, batch_rng.device) - (size - 1) / 2
        # Motion ranges from next to nothing to a tenth of the image and more.
        speed = self._log_uniform(0.03, 8).clamp(max=1)
        speed = speed * (1 + self._bernoulli(0.12))
        # If every scene were crowded, nothing would teach precision on plain ones.
        self._crowding = self._uniform(0.3, 1).maximum(self._gaps.uniform(0.7, 1.2))
        is_moving = self._bernoulli(0.96)
        self._speed = speed * is_moving
        self._speed = torch.maximum(self._speed, self._gaps.uniform(0, 2))

        jump = self._vector(max_jump * size)
        jump = jump * self._uniform(-1.5, 1.5).clamp(0, 1) * is_moving
        drift = self._similarity_flow(0.04, 0.08, self._grid)
        self.camera_flow = (jump + drift) * self._bernoulli(0.85)

    def deformation(self) -> Tensor:
        """A smooth non-rigid flow, (B, 2, S, S) in pixels."""
        fields = []
        for knots, max_fraction, probability in _DEFORMATIONS:
            max_shift = max_fraction * self._size
            field = smooth_field(self._batch_rng, self._count, self._size, knots, max_shift)
            fields.append(field * self._bernoulli(probability))
        return self._speed * torch.stack(fields).sum(0)

    def positions(self, flow: Tensor) -> Tensor:
        """Where the pixels of both images lie on a layer with this flow, (2, B, 2, S, S)."""
        return torch.stack([self._grid + flow, self._grid.expand_as(flow)])

    def paint(self, textures: Tensor, positions: Tensor, max_change: float = 0.3) -> Tensor:
        """Sample randomly rotated, scaled, shifted and recoloured textures: (2, B, 3, S, S)."""
        last_texel = textures.shape[-1] - 1
        texels = _rotated(positions, self._angle())
        texels = texels * self._log_uniform(0.45, 1.3) * self._gaps.texture_zoom()
        texels = texels + self._vector(last_texel)
        # Beyond its edges, a texture repeats in mirror image.
        texels = ((texels % (2 * last_texel)) - last_texel).abs()
        textures = colour_jitter(self._batch_rng, textures, 0.35)
        colours = torch.stack([sample_at(textures, image_texels) for image_texels in texels])
        return self._gaps.changed(colours, max_change)

    def organ(self, textures: Tensor, probability: float) -> _Layer:
        """A rounded or cornered blob. Some have holes, through which the background shows."""
        centre = self._vector(0.5 * self._size)
        flow = self.camera_flow + self._similarity_flow(0.07, 0.1, self._grid - centre)
        flow = flow + self.deformation()
        positions = self.positions(flow) - centre

        x, y = _rotated(positions, self._angle()).split(1, 2)
        x = x * self._log_uniform(0.4, 1)
        bearing = torch.atan2(y, x)
        radius = self._size * self._log_uniform(0.05, 0.4)
        lobes = sum(self._harmonic(bearing, order) for order in (2, 3, 7))
        rounded = radius * (1 + lobes) - torch.hypot(x, y)
        shear = self._uniform(-0.6, 0.6)
        cornered = radius - torch.maximum(x.abs(), (y + shear * x).abs())
        signed_distance = torch.lerp(rounded, cornered, self._bernoulli(0.4))

        # Holes open where a random field is negative. Adding 100 closes them all.
        knots = self._batch_rng.uniform(-1, 1, self._count, 1, 24, 24)
        knot_positions = positions * self._log_uniform(0.04, 0.12) + 12
        hole_field = torch.stack([sample_at(knots, points) for points in knot_positions])
        is_solid = self._bernoulli(0.75)
        signed_distance = torch.minimum(signed_distance, 12 * hole_field + 100 * is_solid)

        colour = self.paint(textures, positions)
        return self._shape_layer(flow, colour, signed_distance, probability)

    def instrument(self, textures: Tensor, probability: float) -> _Layer:
        """An instrument, from a bent thread to a thick shaft with open jaws, metal or patterned."""
        shift = self._gaps.instrument_shift()
        # The tip may lie beyond either image, so some instruments enter and some leave.
        tip = self._vector(0.4 * self._size) + shift / 2
        radius = self._size * self._uniform(0.09, 0.45) ** 2
        radius = radius.maximum(self._size * self._gaps.uniform(-0.05, 0.14))
        flow = self.camera_flow + self._similarity_flow(0.11, 0.12, self._grid - tip)
        flow = flow + self._gaps.instrument_flow(self._grid - tip, shift)
        positions = self.positions(flow) - tip

        angle = self._angle()
        along, across = _rotated(positions, angle).split(1, 2)
        bend = self._uniform(-3, 3)
        across = across + along**2 * bend / (self._size * radius.clamp(min=2))
        taper = self._uniform(0, 0.7)
        radius = radius * (1 + taper * along.clamp(min=0) / self._size)
        jaw_length = self._uniform(0, 3) * radius
        jaw_slope = self._uniform(0, 0.3)
        is_open = self._bernoulli(0.5)
        jaw_gap = (jaw_length - along) * jaw_slope * is_open
        # Over a long gap the jaws also swing apart, by another angle in each image.
        swings = torch.stack([self._gaps.uniform(-0.3, 0.5).clamp(min=0) for _ in range(2)])
        lever = (jaw_length - along).clamp(min=0).minimum(jaw_length)
        outwards = across.sign() * torch.cat([-angle.sin(), angle.cos()], 1)
        flow = flow + (swings[1] - swings[0]) * lever[0] * outwards[0]
        off_axis = across.abs() - swings * lever
        across = across.sign() * off_axis.clamp(min=0)
        signed_distance = radius - torch.hypot(along.clamp(max=0), across)
        # The gap is cut out of the shaft. Adding 100 closes it where it is under a pixel wide.
        is_closed = jaw_gap.clamp(min=0) + swings * lever < 0.5
        outside_gap = off_axis - jaw_gap.clamp(min=0) + 100 * is_closed
        signed_distance = torch.minimum(signed_distance, outside_gap)

        lateral = (across / radius).clamp(-1, 1)  # from one edge of the shaft to the other
        shine_strength = self._uniform(0, 0.5)
        shine_position = self._uniform(-0.5, 0.5)
        shine_position = torch.stack(
            [shine_position + self._gaps.uniform(-0.6, 0.6), shine_position]
        )
        shine = shine_strength * torch.exp(-14 * (lateral - shine_position) ** 2)
        tip_brightness = self._uniform(-0.1, 0.3)
        tip_length = self._uniform(1, 5) * radius
        tip_tone = tip_brightness * (tip_length - along).clamp(0, 1)
        pattern = self.paint(textures, positions, max_change=1)
        grey_level = self._uniform(0.08, 0.6)
        pattern_contrast = self._log_uniform(0.05, 0.6)
        metal = grey_level + shine + tip_tone + pattern_contrast * (pattern - 0.5)
        edge_darkening = self._uniform(0.1, 0.6)
        metal = metal * (1 - edge_darkening * lateral**2)
        # No one could find an instrument again that looks like tissue and has also changed.
        is_patterned = self._bernoulli(0.6) * (self._gaps.uniform(0, 1) < 0.3)
        colour = torch.lerp(metal, pattern, is_patterned)
        return self._shape_layer(flow, colour, signed_distance, probability)

    def surround(self) -> _Layer:
        """The dark area around the scope's field of view. It does not move."""
        centre = self._vector(0.5 * self._size)
        radius = self._size * self._uniform(0.55, 1)
        edge_width = self._log_uniform(1, 6)
        alpha = (magnitude(self._grid - centre) - radius) / edge_width + 0.5
        alpha = alpha.clamp(0, 1) * self._bernoulli(_SURROUND_PROBABILITY)
        colour = self._uniform(0, 0.06)
        return _Layer(torch.zeros_like(self.camera_flow), colour, alpha.expand(2, -1, -1, -1, -1))

    def _shape_layer(
        self, flow: Tensor, colour: Tensor, signed_distance: Tensor, probability: float
    ) -> _Layer:
        """A shape with a soft edge and perhaps a shadow, which only some of the scenes show."""
        present = self._uniform(0, 1) < probability * self._crowding
        edge_width = self._log_uniform(0.7, 2)
        alpha = (signed_distance / edge_width + 0.5).clamp(0, 1) * present
        shadow = box_blur(alpha.flatten(0, 1), 13).view_as(alpha)
        shadow_strength = self._uniform(-1, 0.6).clamp(min=0)
        return _Layer(flow, colour, alpha, 1 - shadow * shadow_strength)

    def _similarity_flow(self, max_shift: float, max_roll: float, positions: Tensor) -> Tensor:
        """The flow of a random shift, and of a roll and a zoom about the origin of `positions`.

        `max_shift` is a fraction of the image's side. `max_roll` bounds both the roll, in radians,
        and the relative change of scale.
        """
        roll = self._uniform(-max_roll, max_roll)
        zoom = 1 + self._uniform(-max_roll, max_roll)
        flow = _rotated(positions, roll) * zoom - positions
        flow = flow * self._uniform(0, 1)
        shift = self._vector(max_shift * self._size)
        shift = shift * self._uniform(0, 1)
        return self._speed * (flow + shift)

    def _harmonic(self, bearing: Tensor, order: int) -> Tensor:
        """A random wave with `order` periods around an outline, as a fraction of its radius."""
        amplitude = self._uniform(0, 0.4 / order)
        phase = self._angle()
        return amplitude * (order * bearing + phase).sin()

    # The methods below draw one value for each scene, shaped to broadcast over its pixels.

    def _uniform(self, low: float, high: float) -> Tensor:
        return self._batch_rng.uniform(low, high, self._count, 1, 1, 1)

    def _log_uniform(self, low: float, high: float) -> Tensor:
        return self._batch_rng.log_uniform(low, high, self._count, 1, 1, 1)

    def _bernoulli(self, probability: float) -> Tensor:
        return self._batch_rng.bernoulli(probability, self._count, 1, 1, 1)

    def _angle(self) -> Tensor:
        return self._uniform(0, 2 * math.pi)

    def _vector(self, limit: float) -> Tensor:
        return self._batch_rng.uniform(-limit, limit, self._count, 2, 1, 1)


def _rotated(positions: Tensor, angle: Tensor) -> Tensor:
    """The result of `rotate_axes` as one tensor, in the shape of `positions`."""
    return torch.cat(rotate_axes(positions, angle), -3)
