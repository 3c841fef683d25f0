"""Every command on a pretend cuda:1, and proof that the pretend GPU finds faults.

A new feature joins by adding a command line to RUNS.
"""

import copy
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import typer
import yaml
from medosjepa.cli.app import app
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import medosjepa
from medosjepa.compute.ops import warp
from medosjepa.core.settings.loading import build_config
from medosjepa.core.settings.pretraining import PretrainConfig
from medosjepa.mcjepa.flow.quality import QUALITY_PRESETS
from medosjepa.mcjepa.model import MCJEPA
from medosjepa.motion.files import write_flow
from medosjepa.pretraining import loss
from medosjepa.pretraining.data import loader
from medosjepa.pretraining.data.loader import random_batch
from medosjepa.pretraining.objectives import motion
from medosjepa.synthetic.episodes import GeneratedEpisode
from medosjepa.training.meters import LossMeter
from medosjepa.training.optimiser import Optimiser
from medosjepa.training.steps.step import TrainStep

from .mask_samples import save_masks
from .pretend_gpu import PRETEND_VARIABLE, pretend_gpu, why_no_pretend_gpu
from .pretend_gpu.__main__ import main
from .public_models import baseline_folder
from .samples import MICRO, panning, save_image, save_video

pytestmark = [
    pytest.mark.skipif(bool(why_no_pretend_gpu()), reason=str(why_no_pretend_gpu())),
    pytest.mark.filterwarnings("ignore:.*no training video has it"),  # the episodes are short
]

GPU = torch.device("cuda:1")
STEP = (loader.pretraining_batches, TrainStep.__call__, Optimiser.step, LossMeter.add)
HEADS = {"fast_width": 32, "slow_width": 32, "world_width": 16, "state_width": 4}
# The card chooses the precision, so that CUDA's autocast runs too.
PRESET = MICRO | {
    "precision": "auto",
    "cuda_graph": False,  # recording takes several steps, so only some runs do it
    "finetune": {"heads": HEADS, "batch_size": 8},
}

PRETRAIN = "pretrain {prepared} --preset {preset} --steps 1"
GRAPH = "--set cuda_graph=true"
FINETUNE = "finetune {episodes} --model {run} --preset {preset} --test op2 --steps 2"
# Each name in braces is a path from the fixture `files`.
RUNS = {
    "pretrain": f"{PRETRAIN} --workers 1",
    "pretrain-resumed": "pretrain {prepared} --preset {run}/config.yaml --steps 7 --out {run}",
    "pretrain-adapted": f"{PRETRAIN} --steps 2 --init {{run}} --probe {{episodes}} {GRAPH}",
    "pretrain-operations": "pretrain {operations} --preset {preset} --steps 2 --init {run}",
    "pretrain-taught": f"{PRETRAIN} --teacher {{run}} --set drop_path=0.2 {GRAPH}",
    "pretrain-generated": "pretrain --preset {preset} --steps 1 --set data.generated=true",
    "pretrain-recomputed": f"{PRETRAIN} --set recompute=true --set compile=true {GRAPH}",
    "pretrain-rotary": f"{PRETRAIN} --set model.rotary_base=100 --set model.swiglu=true",
    "pretrain-segmenter": f"{PRETRAIN} --set segmenter_steps=1",
    "finetune-masks": "finetune {masks} --model {segmenter} --val p1 --steps 1 --batch-size 2",
    "segment": "segment {video} {first} --model {segmenter} --overlay",
    "segment-from": "segment {video} --from {drawn} --frame 1 --model {run}",
    "segment-pick": "segment {video} --model {segmenter} --pick 1",
    "instruments": "instruments {video} --model {segmenter}",
    "finetune": FINETUNE,
    "finetune-unfrozen": f"{FINETUNE} --no-freeze",
    "finetune-calibrated": f"{FINETUNE} --val op1",
    "encode": "encode {video} --model {run}",
    "encode-patches": "encode {video} --model {run} --features patches",
    "encode-salience": "encode {video} --model {run} --features salience",
    "encode-timm": "encode {video} --model {resnet}",
    "encode-fused": "encode {video} --model {tuned} --features fused",
    "search": "search {first} --in {embeddings}",
    "flow": "flow {first} {second} --model {run} --truth {truth} --views views --quality best",
    "flow-video": "flow {video} --model {run} --quality fast --save flows",
    "track": "track {video} --model {segmenter} --quality fast --overlay trails.mp4",
    "predict": "predict {episodes}/op2.mp4 --model {tuned} --episode {episodes}/op2.csv",
    "predict-offline": "predict {episodes}/op2.mp4 --model {tuned} --offline --starts-at 1:00",
    "probe": "probe {episodes} --model {run} --test op2",
    "probe-masks": "probe {masks} --model {run} --test p3 --out scores",
    "probe-timm": "probe {masks} --model {resnet} --test p3",
    "verify": "verify --quick",
    "demo": "demo --steps 1",
}
WITHOUT_BFLOAT16 = {"pretrain-recomputed", "finetune-unfrozen", "demo"}


@pytest.fixture(scope="module")
def shared_files(tmp_path_factory, prepared, operations, run):
    folder = tmp_path_factory.mktemp("pretend")
    preset = folder / "preset.yaml"
    preset.write_text(yaml.safe_dump(PRESET))
    episodes = folder / "episodes"
    for seed in range(3):
        GeneratedEpisode(100 + seed, seconds=4).save(episodes / f"op{seed}.mp4")
    options = {"model": run, "preset": preset, "test": "op2", "steps": 1, "device": "cpu"}
    tuned = medosjepa.finetune(episodes, out=folder / "tuned", **options).out
    masks = save_masks(folder / "segmented")
    options = {"model": run, "split": "all", "steps": 0, "device": "cpu"}
    segmenter = medosjepa.finetune(masks, out=folder / "segmenter", **options).out
    frames = panning(2, 32, 48)
    write_flow(folder / "truth.flo", np.full((32, 48, 2), (-2, 0), np.float32))
    baseline_folder("test_resnet", folder / "resnet")
    video = save_video(folder / "video.mp4", frames)
    return {
        "embeddings": medosjepa.encode(video, model=run, out=folder / "all.npz", device="cpu").out,
        "resnet": folder / "resnet",
        "prepared": prepared,
        "operations": operations,
        "preset": preset,
        "episodes": episodes,
        "tuned": tuned,
        "masks": masks,
        "segmenter": segmenter,
        "video": video,
        "first": save_image(folder / "first.png", frames[0]),
        "second": save_image(folder / "second.png", frames[1]),
        "drawn": save_image(folder / "drawn.png", (frames[0] > 128)[..., [0] * 3] * np.uint8(255)),
        "truth": folder / "truth.flo",
    }


@pytest.fixture
def files(shared_files, run, tmp_path):
    return shared_files | {"run": shutil.copytree(run, tmp_path / "run")}  # resuming changes it


@pytest.fixture
def less_work(shared_files, monkeypatch):
    """The same code with fewer repeats, because each operator costs a call into Python."""
    preset = shared_files["preset"]

    def with_options(workflow, **forced):
        return lambda *arguments, **options: workflow(*arguments, **options | forced)

    changes = {
        "pretraining.task.HELD_OUT_FRAMES": 16,
        "pretraining.trial._STEPS_TO_PEAK": 1,
        "workflows.demo.EPISODES": 3,
        "workflows.demo.HELD_OUT": 1,
        "workflows.demo.SECONDS": 4,
        "workflows.demo.pretrain": with_options(medosjepa.pretrain, preset=preset),
        "workflows.demo.finetune": with_options(medosjepa.finetune, preset=preset),
        "workflows.demo.flow": with_options(medosjepa.flow, quality="fast"),
    }
    for name, value in changes.items():
        monkeypatch.setattr(f"medosjepa.{name}", value)
    monkeypatch.setitem(
        QUALITY_PRESETS, "best", replace(QUALITY_PRESETS["best"], max_iterations=1, max_rounds=1)
    )


@pytest.fixture
def machine():
    with pretend_gpu() as machine:
        yield machine


def waits_in_steps(machine):
    return [wait for wait in machine.waits if wait.inside(*STEP)]


def test_every_command_that_takes_a_device_is_run():
    commands = typer.main.get_command(app).commands
    with_device = {
        name
        for name, command in commands.items()
        if any("--device" in parameter.opts for parameter in command.params)
    }
    assert with_device == {line.split()[0] for line in RUNS.values()}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.usefixtures("small_checks")
def test_a_command_works_on_the_chosen_gpu_alone(name, command, files, less_work, monkeypatch):
    if name.startswith(("pretrain-", "demo")):  # `pretrain` and `verify` try the batch
        monkeypatch.setattr("medosjepa.pretraining.run.fit_to_gpu", lambda config, *_: config)
    arguments = [argument.format(**files) for argument in RUNS[name].split()]
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # as it is outside the tests
    with pretend_gpu((7, 5) if name in WITHOUT_BFLOAT16 else (8, 0)) as machine:
        result = command.json(*arguments, "--device", GPU)
    assert "speed-up" not in str(result.get("warnings"))
    assert not machine.rounds_to_tf32
    other, chosen = machine.gpus
    assert chosen.kernels > 0
    assert other.kernels == other.memory.peak == 0
    if arguments[0] == "pretrain":
        assert waits_in_steps(machine) == []


def test_the_module_runs_a_command_on_the_card_that_it_is_given(monkeypatch):
    def report(**_):
        seen.append((torch.cuda.get_device_capability(), torch.cuda.mem_get_info()))
        seen.append(json.loads(os.environ[PRETEND_VARIABLE]))
        raise medosjepa.UserError("Seen.")

    seen = []
    monkeypatch.setattr(medosjepa, "verify", report)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["", "--memory", "8", "--capability", "7.5", "verify"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert seen == [((7, 5), (8e9, 8e9)), {"capability": [7, 5], "memory": 8e9}]


def on_gpu(*shape):
    return torch.rand(shape, device=GPU)


def under_autocast(function, *arguments):
    with torch.autocast("cuda", torch.bfloat16):
        return function(*arguments)


MIXED = "on the same device"
FAULTS = {
    "cpu generator": (
        lambda: torch.randn(2, device=GPU, generator=torch.Generator()),
        "Expected a 'cuda' device type for generator",
    ),
    "gpu generator on the cpu": (
        lambda: torch.randn(2, generator=torch.Generator(GPU)),
        "Expected a 'cpu' device type for generator",
    ),
    "cpu grid": (
        lambda: F.grid_sample(on_gpu(1, 3, 4, 4), torch.zeros(1, 4, 4, 2), align_corners=False),
        MIXED,
    ),
    "other gpu": (lambda: warp(on_gpu(1, 3, 4, 4), on_gpu(1, 2, 4, 4).to("cuda:0")), MIXED),
    "bare cuda": (lambda: on_gpu(2) + torch.ones(2, device="cuda"), MIXED),
    "absent gpu": (lambda: torch.ones(2, device="cuda:2"), "invalid device ordinal"),
    "model on the cpu": (lambda: torch.nn.Linear(2, 2)(on_gpu(1, 2)), MIXED),
    "sum on the cpu": (lambda: torch.zeros(()).add_(on_gpu()), MIXED),
    "stack with a cpu number": (lambda: torch.stack([on_gpu(), torch.zeros(())]), MIXED),
    "gpu index into the cpu": (lambda: torch.ones(3)[on_gpu(2).long()], MIXED),
    "numpy": (lambda: on_gpu(2).numpy(), "can't convert cuda:1"),
    "asarray": (lambda: np.asarray(on_gpu(2)), "can't convert cuda:1"),
    "banned by autocast": (
        lambda: under_autocast(F.binary_cross_entropy, on_gpu(2), on_gpu(2)),
        "unsafe to autocast",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_a_gpu_refuses_is_refused(name, machine):
    fault, message = FAULTS[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        fault()


def test_what_a_gpu_allows_is_allowed(machine):
    values = torch.arange(3, device=GPU) * torch.tensor(2)
    assert values[torch.tensor([2, 0])].tolist() == [4, 0]
    assert values.unsqueeze_(0).shape == (1, 3)
    with ThreadPoolExecutor() as threads:
        assert threads.submit(torch.ones(2).to, GPU).result().device == GPU


def test_a_module_keeps_its_parameters_there_and_back(machine):
    layer = torch.nn.Linear(2, 2)
    weight = layer.weight
    layer.to(GPU)(on_gpu(1, 2)).sum().backward()
    assert weight.device == weight.grad.device == GPU
    layer.cpu()
    assert layer.weight is weight
    assert weight.grad.numpy().any()
    assert torch.cuda.memory_allocated(GPU) == 0


def test_a_card_older_than_the_build_runs_no_kernel():
    with pretend_gpu((7, 0)), pytest.raises(RuntimeError, match="no kernel image"):
        torch.ones(2, device=GPU)


def test_a_bare_cuda_is_the_current_device(machine):
    def gpu_indices():
        made = [torch.ones(1, device="cuda"), torch.ones(1).cuda(), torch.ones(1).to("cuda")]
        return {tensor.device.index for tensor in made}

    with torch.cuda.device(GPU):
        assert gpu_indices() == {1}
    assert gpu_indices() == {0}
    torch.cuda.set_device(1)
    assert gpu_indices() == {1}


def test_waits_planted_in_a_real_step_are_found(machine, files, less_work, monkeypatch):
    def plant(module, name, wait):
        original = getattr(module, name)

        def planted(*arguments):
            return wait(original(*arguments))

        monkeypatch.setattr(module, name, planted)

    def in_drawing(batch):
        return batch._replace(drop_path=torch.ones(8, 2, 2, 2).to(GPU))

    def in_forward(loss):
        return loss * (loss.item() > 0)

    class InBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, flow):
            return flow.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient[gradient.isfinite()].view_as(gradient)

    plant(loader, "draw_batch", in_drawing)
    plant(loss, "weighted_loss", in_forward)
    plant(motion, "resize_flow", InBackward.apply)
    medosjepa.pretrain(files["prepared"], preset=files["preset"], steps=1, device=str(GPU))
    causes = {wait.cause for wait in waits_in_steps(machine)}
    assert causes == {"copy to cuda", "item", "boolean index"}


@pytest.mark.parametrize("recompute", [False, True])
def test_a_steps_gradients_equal_the_cpus(recompute, machine):
    torch.manual_seed(5)  # the loss has kinks, and with some weights rounding crosses one
    config = build_config(PretrainConfig, MICRO, {"refiner.finest_stride": 8})
    plain = MCJEPA(config.model)
    for parameter in plain.parameters():  # untrained decoders would pass no gradient back
        parameter.data += 0.02 * torch.randn_like(parameter)
    moved = copy.deepcopy(plain).to(GPU)
    moved.encoder.recompute = recompute
    batch = random_batch(config, torch.device("cpu"))
    for model, inputs in (
        (plain, batch),
        (moved, tree_map_only(torch.Tensor, lambda part: part.to(GPU), batch)),
    ):
        loss.pretraining_losses(model, inputs, config, 1)["loss"].backward()
    expected = {name: weight.grad for name, weight in plain.named_parameters()}
    actual = {name: weight.grad.cpu() for name, weight in moved.named_parameters()}
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


class ScaledProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, first, second):
        ctx.scale = scale
        ctx.save_for_backward(first, second)
        return scale * first * second, first + second

    @staticmethod
    def backward(ctx, of_product, of_sum):
        first, second = ctx.saved_tensors
        of_product = ctx.scale * of_product
        return None, of_product * second + of_sum, of_product * first + of_sum


def test_autograd_grad_passes_through_a_custom_function(machine):
    leaf = on_gpu(3).requires_grad_()
    constant = on_gpu(3)
    doubled = 2 * leaf
    product, _ = ScaledProduct.apply(5, constant, doubled)
    actual = torch.autograd.grad(product.sum(), [doubled, leaf])
    torch.testing.assert_close(actual, (5 * constant, 10 * constant))
    assert leaf.grad is None
    with pytest.raises(RuntimeError, match="a second time"):
        product.sum().backward()


@pytest.mark.parametrize("values", [True, False])
def test_memory_is_that_of_the_live_storages(values):
    with pretend_gpu(memory=16384, values=values):
        whole = torch.zeros(1024, device=GPU)
        view = whole[:8].add_(1)
        small = view + 1
        assert torch.cuda.memory_allocated(GPU) == 4096 + 512
        del whole, small
        assert torch.cuda.mem_get_info(GPU) == (16384 - 4096, 16384)
        assert torch.cuda.max_memory_allocated(GPU) == 4096 + 512
        torch.cuda.reset_peak_memory_stats(GPU)
        assert torch.cuda.max_memory_allocated(GPU) == 4096

        torch.cuda.set_per_process_memory_fraction(0.5, GPU)
        torch.zeros(1024, device=GPU)
        with pytest.raises(torch.OutOfMemoryError):
            torch.zeros(1025, device=GPU)
        del view
        assert torch.cuda.memory_allocated(GPU) == torch.cuda.max_memory_allocated(0) == 0


@pytest.mark.parametrize(("recompute", "kept"), [(False, 3), (True, 0)])
def test_the_backward_pass_frees_what_the_forward_pass_kept(recompute, kept, machine):
    def chain(values):
        return values.exp().exp().exp().sum()

    leaf = torch.zeros(1024, device=GPU, requires_grad=True)
    loss = checkpoint(chain, leaf, use_reentrant=False) if recompute else chain(leaf)
    assert torch.cuda.memory_allocated(GPU) == (1 + kept) * 4096 + 512
    loss.backward()
    assert torch.cuda.memory_allocated(GPU) == 2 * 4096 + 512  # the leaf, its gradient, the loss


def test_attention_keeps_no_matrix_and_without_values_takes_no_ram():
    heads = 8
    tokens = 2**20
    width = 64
    with pretend_gpu(values=False):
        query = torch.empty(1, heads, tokens, width, device=GPU, requires_grad=True)
        before = torch.cuda.memory_allocated(GPU)
        output = under_autocast(F.scaled_dot_product_attention, query, query, query)
        kept = torch.cuda.memory_allocated(GPU) - before
    assert output.dtype == torch.bfloat16
    # Autocast makes a query, a key and a value. The log-sum-exp is in float32.
    assert kept == 4 * output.nbytes + 4 * heads * tokens


def test_torch_is_as_before_afterwards():
    def state():
        return (
            torch.cuda.is_available(),
            torch.Generator,
            torch.backends.cudnn.enabled,
            torch._C._only_lift_cpu_tensors(),
            torch._dynamo.eval_frame._stance.stance,
            torch._C._dispatch_dump("aten::empty.memory_format"),
            torch._C._dispatch_dump("aten::uniform_"),
        )

    before = state()
    with pretend_gpu():
        torch.cuda.set_device(1)
        inside = state()
    assert state() == before != inside
    assert torch.accelerator.current_device_index() == 0
