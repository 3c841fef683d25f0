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
    rounds: int  # of post-processing, on the finest level

    def iterations(self, pixels: int) -> int:
        """The refiner's iterations on a pyramid level of this many pixels.

        Coarse levels get the most, since iterations there cost little and gain the most.
        """
        return min(max(self.iteration_budget // pixels, 1), self.max_iterations)


QUALITY_PRESETS: dict[Quality, QualityPreset] = {
    "fast": QualityPreset(
        max_patches=160, max_pixels=18_000, iteration_budget=10_000, max_iterations=2, rounds=0
    ),
    "standard": QualityPreset(
        max_patches=700, max_pixels=120_000, iteration_budget=62_000, max_iterations=6, rounds=2
    ),
    "best": QualityPreset(
        max_patches=1000, max_pixels=2_400_000, iteration_budget=700_000, max_iterations=6, rounds=3
    ),
}
