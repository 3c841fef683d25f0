import numpy as np
import pytest
import torch

from medosjepa.finetuning.held_out.choosing import clearly_best
from medosjepa.medos.heads import KernelFeatures


@pytest.mark.parametrize(
    ("gains", "chosen"),
    [
        ([0.05, 0.1, 0.3], 0),  # three patients may all agree by chance
        ([0.2, 0.21, 0.22], 1),
        ([0.05, 0.1, 0.3] * 5, 1),
        ([-0.2, -0.21, -0.22], 0),
        ([0.0, 0.0], 0),
        ([0.01], 1),
    ],
)
def test_the_default_stays_unless_the_patients_clearly_agree(gains, chosen):
    losses = np.stack([np.ones(len(gains)), 1 - np.array(gains)], 1)
    assert clearly_best(losses, 0, 0.975) == chosen


def test_kernel_features_measure_likeness_whatever_a_tokens_length():
    token, other = torch.eye(2, 16)
    tokens = torch.stack([token, 50 * token, token + other, other, -token])
    features = KernelFeatures(16)(tokens)
    likeness = features @ features[0] / features[0].square().sum()
    cosines = torch.tensor([1, 1, 0.5**0.5, 0, -1])
    torch.testing.assert_close(likeness, (2 * (cosines - 1)).exp(), atol=0.06, rtol=0)
