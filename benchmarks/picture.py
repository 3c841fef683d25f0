"""Draw the README's figure: a generated pair, the starter's flow, and the true flow."""

from pathlib import Path

import torch
from flow import generated_pairs

import medosjepa
from medosjepa.motion.colour_wheel import colour_scale, flow_colours
from medosjepa.video.images import titled_grid, write_image
from medosjepa.video.tensors import to_array, to_pixels

SCENE = 21  # it looks the most like surgery
TITLES = ["First frame", "Second frame", "medosjepa flow", "True flow"]


@torch.inference_mode()
def main() -> None:
    scenes = generated_pairs()
    first = scenes.first[[SCENE]]
    second = scenes.second[[SCENE]]
    estimate = medosjepa.load("starter").flow(first, second)
    flows = to_array(torch.cat([estimate, scenes.flow[[SCENE]]]))
    colours = [flow_colours(flow, colour_scale(flows[1])) for flow in flows]
    row = [*to_pixels(torch.cat([first, second])), *colours]
    write_image(Path(__file__).parents[1] / "docs/flow.jpg", titled_grid(TITLES, [row]))


if __name__ == "__main__":
    main()
