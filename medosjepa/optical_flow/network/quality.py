"""The compute budgets of flow inference, one for each value of `--quality`."""

from dataclasses import dataclass

from medosjepa.core.config import Quality


@dataclass(frozen=True)
class QualityPreset:
    """How fine the refiner's pyramid is, and how often each stage of inference runs.

    A round of post-processing is one weighted median filter and one variational refinement.
    """

    max_patches: int  # of an image, for the ViT
    max_pixels: int  # of the pyramid's finest level, which bounds the memory
    iteration_budget: int  # pixels times refiner iterations, on each level
    max_iterations: int  # on each level
    round_budget: int  # pixels times rounds of post-processing
    max_rounds: int

    def iterations(self, pixels: int) -> int:
        """The refiner's iterations on a pyramid level of this many pixels.

        Coarse levels get the most, since iterations there cost little and gain the most.
        """
        return min(max(self.iteration_budget // pixels, 1), self.max_iterations)

    def rounds(self, pixels: int) -> int:
        """The rounds of post-processing for an image of this many pixels."""
        return min(max(self.round_budget // pixels, 1), self.max_rounds)


QUALITY_PRESETS: dict[Quality, QualityPreset] = {
    "fast": QualityPreset(
        max_patches=200,
        max_pixels=30_000,
        iteration_budget=8_000,
        max_iterations=2,
        round_budget=0,
        max_rounds=0,
    ),
    "standard": QualityPreset(
        max_patches=560,
        max_pixels=2_400_000,
        iteration_budget=90_000,
        max_iterations=6,
        round_budget=700_000,
        max_rounds=2,
    ),
    "best": QualityPreset(
        max_patches=1000,
        max_pixels=2_400_000,
        iteration_budget=900_000,
        max_iterations=6,
        round_budget=10**9,
        max_rounds=3,
    ),
}
