"""Choosing a GPU, and refusing one that torch cannot use."""

import pytest
import torch

import medosjepa
from medosjepa.compute.devices import choose_device
from medosjepa.compute.distributed import init_distributed

from ..samples import panning, save_image

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_126 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(monkeypatch):
    """A function that sets what torch reports about the machine's GPUs."""

    def describe(available=True, count=2, capability=(8, 0), built_for=CUDA_13):
        answers = {
            "is_available": available,
            "device_count": count,
            "get_device_capability": capability,
            "get_arch_list": built_for,
            "get_device_name": "Card",
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return describe


@pytest.mark.parametrize(
    ("capability", "built_for"),
    [((7, 5), CUDA_13), ((8, 9), CUDA_13), ((13, 0), CUDA_13), ((6, 1), CUDA_126), ((9, 0), [])],
)
def test_a_card_that_the_build_has_kernels_for_is_chosen(machine, capability, built_for):
    machine(capability=capability, built_for=built_for)
    assert choose_device(None) == torch.device("cuda:0")


@pytest.mark.parametrize("name", [None, "cuda"])
@pytest.mark.parametrize(
    ("description", "remedy"),
    [
        ({"capability": (7, 0)}, r"no kernels for the Card \(compute capability 7\.0\).*cu126"),
        ({"capability": (12, 0), "built_for": CUDA_126}, "for a newer CUDA"),
        ({"available": False}, "driver is too old.*cu126"),
    ],
)
def test_training_refuses_a_gpu_that_torch_cannot_use(machine, description, remedy, name):
    machine(**description)
    with pytest.raises(medosjepa.UserError, match=f"{remedy}.*--device cpu"):
        medosjepa.pretrain("videos", device=name)


def test_a_build_without_cuda_is_refused_beside_a_gpu(machine, monkeypatch):
    machine(available=False, count=0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    listing = type("Listing", (), {"stdout": b"GPU 0: Card"})
    monkeypatch.setattr("subprocess.run", lambda *_, **__: listing)
    with pytest.raises(medosjepa.UserError, match="built without it"):
        choose_device(None)


def test_the_cpu_is_chosen_without_a_gpu_or_with_all_hidden(machine, monkeypatch):
    machine(available=False, count=0)
    assert choose_device(None).type == "cpu"
    machine(available=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device(None).type == "cpu"


def test_inference_warns_of_an_old_driver_and_falls_back_to_the_cpu(machine, run, tmp_path):
    machine(available=False)
    image = save_image(tmp_path / "a.png", panning(1)[0])
    with pytest.warns(UserWarning, match="cu126.*Going on with the CPU"):
        assert medosjepa.encode(image, model=run).rows == 1
    with pytest.raises(medosjepa.UserError, match="cu126"):
        medosjepa.encode(image, model=run, device="cuda")


def test_one_named_gpu_is_refused_for_several_processes(machine, command):
    machine(count=4)
    refusal = command.refusal("pretrain", ".", "--devices", 2, "--device", "cuda:2")
    assert "CUDA_VISIBLE_DEVICES" in refusal


@pytest.mark.parametrize(
    ("local_rank", "named", "cause"),
    [
        (None, "cuda:0", "LOCAL_RANK is not set"),
        ("2", "cuda:0", r"LOCAL_RANK 2, and sees 2 GPU"),
        ("0", "cuda:1", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_launch_that_gives_a_rank_no_gpu_of_its_own_is_refused(
    machine, monkeypatch, local_rank, named, cause
):
    machine()
    launch = {"WORLD_SIZE": "4", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in (launch | ({"LOCAL_RANK": local_rank} if local_rank else {})).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(medosjepa.UserError, match=cause), init_distributed(torch.device(named)):
        pass
