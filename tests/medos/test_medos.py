import numpy as np
import pytest
import torch

from medosjepa import MedOS, ModelConfig, UserError
from medosjepa.core.constants import POSE
from medosjepa.core.settings.medos import HeadsConfig, MedOSConfig, Vocabulary
from medosjepa.datasets.kinematics import Kinematics
from medosjepa.finetuning.loss import box_cover
from medosjepa.mcjepa.frame_features import frame_features
from medosjepa.medos.heads import heatmap_peaks, waypoint_readout
from medosjepa.medos.layers import Standardise
from medosjepa.medos.operation import Operation
from medosjepa.medos.world_model import WorldModel, plan

from ..samples import MICRO


def random_medos(device, parts=None, **vocabulary):
    config = MedOSConfig(
        backbone=ModelConfig(**MICRO["model"], salience=False),
        heads=parts or HeadsConfig(),
        vocabulary=Vocabulary(**vocabulary),
    )
    model = MedOS(config).to(device).eval()
    for parameter in model.readouts.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return model.requires_grad_(False)


def test_the_papers_shapes_and_absent_vitals_are_zeros(device):
    model = random_medos(device)
    images = torch.rand(2, 3, 50, 70, device=device)
    output = model(images)
    zeros = torch.zeros(2, 1, device=device)
    assert output.risk_score.shape == (2, 1) and output.robot_waypoints.shape == (2, 3, 6)
    assert output.heatmap.shape == (2, 1, 4, 4) and output.step_logits.shape == (2, 2)
    assert torch.equal(model(images, zeros).risk_score, output.risk_score)
    assert not torch.equal(model(images, zeros + 1).risk_score, output.risk_score)


def test_a_head_without_labels_gives_nothing(device):
    model = random_medos(device, heads=("step",), tools=0)
    images = torch.rand(1, 3, 32, 32)
    output = model(images.to(device))
    assert [name for name, value in vars(output).items() if value is not None] == ["step_logits"]
    with pytest.raises(ValueError, match="no world model"):
        model.belief_state(images.to(device))


@pytest.mark.parametrize(
    ("ablation", "left"),
    [
        ({}, {"memory", "filter"}),
        ({"memory": False}, {"filter"}),
        ({"step_memory": 0}, {"memory"}),
        ({"system2": False}, set()),
    ],
)
def test_the_memory_and_the_filter_can_each_be_left_out(ablation, left):
    model = random_medos("cpu", HeadsConfig(**ablation), heads=("step",), tools=0)
    model.step_chain.fit([(np.arange(20.0), np.repeat([0, 1], 10), True)], period=1)
    model.calibration["trust_step"] = 1
    for parameter in model.system2.parameters() if model.system2 else ():
        torch.nn.init.normal_(parameter, std=0.1)
    features = frame_features(model.backbone, torch.rand(2, 3, 32, 32))
    answers = Operation(model, 0)(features, torch.arange(2.0).double(), model.absent_inputs(2))
    stages = answers.step_evidence.exp(), answers.step_prior, answers.step
    changes = {"filter": stages[:2], "memory": stages[1:]}
    assert {part for part, (a, b) in changes.items() if not torch.allclose(a[1], b[1])} == left


def test_the_planner_finds_the_actions_of_a_known_world(device):
    world = WorldModel(3, HeadsConfig(state_width=2)).to(device).eval().requires_grad_(False)
    world.push.weight.copy_(torch.tensor([[0.0, 2, 0], [-2, 0, 0]]))
    world.scale.deviation.copy_(torch.tensor([5.0, 5, 0]))
    start = torch.zeros(1, 2, device=device)
    goal = torch.tensor([[4.0, 2]], device=device)
    actions = plan(world, start, goal, horizon=4, seed=0)
    assert actions.sum(1)[0].tolist() == pytest.approx([-5, 10, 0], abs=0.2)
    assert world.rollout(start, actions.repeat(1, 5, 1))[0, -1].tolist() == pytest.approx(
        [20, 10], abs=0.5
    )


def test_a_boxs_cover_peaks_inside_it(device):
    boxes = torch.tensor([[[0.5, 0.0, 0.375, 0.25], [torch.nan] * 4]], device=device)
    cover = box_cover(boxes, 4, 4)
    assert cover[0, 0, 0].tolist() == [0, 0, 1, 0.5] and cover.sum() == 1.5
    x, y = heatmap_peaks(cover)[0].tolist()
    assert 0.5 < x < 0.875 and y < 0.25


def test_waypoints_emphasise_each_coordinates_own_past():
    time = np.arange(90) / 30
    position = np.zeros((90, 2, 3))
    position[:, 0, 1] = time - time[-1]  # the first tool moves along y, and arrives at zero
    robot = Kinematics(time, position, np.broadcast_to(np.eye(3), (90, 2, 3, 3)), np.zeros((90, 2)))
    moved = robot.state(time[-1:]) - robot.state(time[:1])
    moved[..., :POSE] = 0
    emphasis = waypoint_readout(8, tools=2).emphasis
    emphasised = (emphasis > 1).float() @ torch.tensor(moved.ravel()).float()
    assert (emphasised.view(3, 6) > 0).tolist() == [[False, True, False, False, False, False]] * 3


def test_a_column_that_never_varied_gives_zero_and_no_gradient():
    scale = Standardise(2)
    scale.fit(torch.tensor([[1.0, 0], [1, 4]]))
    values = torch.tensor([[1.0, 4], [5, 0]], requires_grad=True)
    standardised = scale(values)
    standardised.sum().backward()
    assert standardised.tolist() == [[0, 1], [0, -1]]
    assert values.grad.tolist() == [[0, 0.5], [0, 0.5]]


def test_a_stream_refuses_what_would_spoil_its_memory_and_goes_on():
    model = random_medos("cpu", heads=("step",), steps=("a", "b"))
    with pytest.raises(UserError, match="number of seconds"):
        model.stream(starts_at="12:30")
    stream = model.stream()
    frame = torch.rand(3, 32, 32)
    with pytest.raises(UserError, match="from the video's start"):
        stream(frame, time=1.8e9)
    for bad in (frame * torch.nan, frame[:, :0], np.zeros((0, 32, 3), np.uint8)):
        with pytest.raises(UserError, match="frame"):
            stream(bad)
    np.testing.assert_array_equal(stream(frame).step, model.stream()(frame).step)
