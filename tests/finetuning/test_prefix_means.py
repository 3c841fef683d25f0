import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from medosjepa.finetuning.data.prefix_means import PrefixMeans

LENGTHS = [1, 64, 65, 200, 7]


def plain_means(values):
    videos = values.cpu().double().split(LENGTHS)
    means = [video[: row + 1].mean(0) for video in videos for row in range(len(video))]
    return torch.stack(means).float()


def test_the_means_follow_changed_rows_and_equal_rebuilt_ones_to_the_bit(device):
    values = torch.randn(sum(LENGTHS), 9, device=device)[:, :5]
    every_row = torch.arange(len(values), device=device)
    means = PrefixMeans(values, LENGTHS)
    for count in (1, 3, 40):
        rows = torch.randint(len(values), (count,), device=device)
        values[rows] = values[rows] + 3
        means.refresh(rows)
        torch.testing.assert_close(means.at(every_row).cpu(), plain_means(values))
        assert torch.equal(means.at(every_row), PrefixMeans(values, LENGTHS).at(every_row))


def test_no_later_row_and_no_other_video_reaches_a_mean():
    values = torch.ones(sum(LENGTHS), 1)
    values[100] = torch.nan
    is_nan = PrefixMeans(values, LENGTHS).at(torch.arange(len(values))).isnan()
    assert is_nan.nonzero()[:, 0].tolist() == list(range(100, 130))


class Work(TorchDispatchMode):
    """Counts the elements of all new tensors."""

    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation._schema.is_mutable:
            self.elements += sum(tensor.numel() for tensor in tree_leaves(result))
        return result


def test_a_steps_work_does_not_grow_with_the_number_of_videos():
    counts = []
    for videos in (2, 50):
        # Meta tensors have no values, so anything that waited for one would fail.
        means = PrefixMeans(torch.empty(300 * videos, 8, device="meta"), [300] * videos)
        rows = torch.zeros(16, dtype=torch.long, device="meta")
        with Work() as work:
            means.refresh(rows)
            means.at(rows)
        counts.append(work.elements)
    assert counts[0] == counts[1] > 0
