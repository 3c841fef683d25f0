import torch

from medosjepa.training.muon import Muon, orthogonalised


def test_an_update_keeps_its_singular_vectors_and_evens_out_their_values(device):
    left, _, right = torch.linalg.svd(torch.randn(12, 4), full_matrices=False)
    matrix = left * torch.tensor([10, 3, 1, 0.3]) @ right
    values = left.T @ orthogonalised(matrix[None].to(device))[0].cpu() @ right.T
    torch.testing.assert_close(values, torch.eye(4), atol=0.35, rtol=0)


def test_a_step_that_is_not_finite_leaves_no_trace(device):
    start, gradient = torch.randn(2, 6, 4, device=device)

    def after(*gradients):
        weight = torch.nn.Parameter(start.clone())
        muon = Muon([weight], {"lr": 0.1, "weight_decay": 0.1})
        for each in gradients:
            weight.grad = each
            muon.update(each.isfinite().all())
        return weight

    assert ((after(gradient) - start) * gradient).sum() < 0
    assert torch.equal(after(gradient, gradient * torch.nan, -gradient), after(gradient, -gradient))
