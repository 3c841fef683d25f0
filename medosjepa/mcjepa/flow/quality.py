"""The compute budgets of flow inference, one for each value of `--quality`."""

import math
import sys
from dataclasses import dataclass, replace

from medosjepa.core.settings.config import Quality


@dataclass(frozen=True)
class QualityPreset:
    """How fine the refiner's pyramid is, and how often each stage of inference runs.

    A round of post-processing is one weighted median filter and one variational refinement.
    """

    max_patches: int  # of an image, for the ViT
    max_pixels: int  # of the pyramid's finest level, which bounds the memory
    iteration_budget: int  # pixels times refiner iterations, on each level
    max_iterations: int  # on each level
    max_rounds: int  # of post-processing, on the finest level
    round_budget: int = sys.maxsize  # the image's pixels times those rounds
    always_filter: bool = False  # whether the median also runs where what moves matches badly
    max_flipped_pixels: float = 0  # up to which the pair is also solved upside down
    # Whether the finest level's pixels come out of the iteration budget, so that small pictures
    # get more iterations than the coarse levels of large ones.
    shares_budget: bool = False
    searching_iterations: float = math.inf  # from which a level also gets a `local_search`
    solver_iterations: int = 10  # of each variational refinement
    uses_head: bool = True  # if not, the refiner starts from the global matches
    bfloat16: bool = False  # for the ViT and the decoders, on a CPU that has it

    def iterations(self, pixels: int, image_pixels: int) -> int:
        """The refiner's iterations on a pyramid level of this many `pixels`.

        Coarse levels get the most, since iterations there cost little and gain the most.
        """
        spent = min(image_pixels, self.max_pixels) if self.shares_budget else 0
        return min(max((self.iteration_budget - spent) // pixels, 1), self.max_iterations)

    def rounds(self, pixels: int) -> int:
        """The rounds of post-processing for an image of this many pixels."""
        return min(max(self.round_budget // pixels, 1), self.max_rounds)


QUALITY_PRESETS: dict[Quality, QualityPreset] = {
    "fast": QualityPreset(
        max_patches=120, max_pixels=12_000, iteration_budget=2_000, max_iterations=2, max_rounds=0
    ),
    "standard": QualityPreset(
        max_patches=700,
        max_pixels=120_000,
        iteration_budget=145_000,
        max_iterations=4,
        max_rounds=1,
        shares_budget=True,
        searching_iterations=4,
        solver_iterations=6,
        uses_head=False,
        bfloat16=True,
    ),
    "best": QualityPreset(
        max_patches=1000,
        max_pixels=2_400_000,
        iteration_budget=700_000,
        max_iterations=6,
        max_rounds=3,
        uses_head=False,
    ),
}
# Without global matching the refiner must find long motion by itself, so it runs for longer.
# Models of format 1 use these, and must keep giving the same flow, so they never change.
_SEARCHING = replace(
    QUALITY_PRESETS["best"], always_filter=True, searching_iterations=3, uses_head=True
)
UNGUIDED_PRESETS: dict[Quality, QualityPreset] = {
    "fast": replace(QUALITY_PRESETS["fast"], max_pixels=30_000, iteration_budget=8_000),
    "standard": replace(
        _SEARCHING,
        iteration_budget=90_000,
        max_rounds=2,
        round_budget=700_000,
        max_flipped_pixels=250_000,
    ),
    "best": replace(_SEARCHING, iteration_budget=900_000, max_flipped_pixels=math.inf),
}
