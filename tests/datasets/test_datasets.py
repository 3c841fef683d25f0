import json

import numpy as np
import pytest

from medosjepa import UserError
from medosjepa.core.settings.reading import ReadingConfig
from medosjepa.datasets.episode import Dataset, Episode, Signals
from medosjepa.datasets.kinematics import Kinematics, rotation_matrices, rotation_vectors
from medosjepa.datasets.readers.detect import read_dataset
from medosjepa.datasets.readers.label_formats import FOLDER_LAYOUTS, PUBLIC_SETS
from medosjepa.datasets.splits import make_folds

from ..samples import panning, save_image, save_video

NO_BOX = [-1] * 4


def read(root):
    return read_dataset(root, pytest.fail)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def frames(folder, numbers, pattern="{:06d}.png"):
    for number, frame in zip(numbers, panning(len(numbers), 32, 48), strict=True):
        save_image(folder / pattern.format(number), frame)


def vector(triplet, phase, box=NO_BOX):
    return [triplet, 0, 1, *box, 0, 0, 1, *NO_BOX, phase]


def cholect50(root, annotations):
    frames(root / "videos/VID06", [2, 3, 10, 11])
    categories = {
        "phase": {"1": "clip", "0": "prepare"},
        "triplet": {"-1": "none", "0": "a", "1": "b", "2": "c"},
    }
    write(
        root / "labels/VID06.json",
        json.dumps({"categories": categories, "annotations": annotations}),
    )
    write(
        root / "label_mapping.txt",
        "# IVT, I, V, T, IV, IT\n0,0,0,0,0,0\n1,0,1,0,1,0\n2,1,0,0,10,15\n",
    )
    return root


def test_cholect50_keeps_idle_frames_and_counts_a_repeated_triplet_once(tmp_path):
    box = [0.1, 0.2, 0.3, 0.4]
    annotations = {"10": [vector(1, 1, box), vector(1.0, 1)], "2": [vector(-1, 0)], "3": []}
    dataset = read(cholect50(tmp_path, annotations))
    episode = dataset.episodes[0]
    times = np.array([2.0, 3, 10, 11])
    assert (dataset.kind, dataset.action_classes) == ("CholecT50", ["a", "b", "c"])
    assert dataset.action_groups["ap_i"] == [0, 0, 1]
    assert episode.step.at(times, None).tolist() == ["prepare", None, "clip", None]
    expected = [[0, 0, 0], [0, 0, 0], [0, 1, 0], [np.nan] * 3]
    np.testing.assert_array_equal(episode.action.at(times, np.nan), expected)
    np.testing.assert_allclose(episode.boxes.at(times, np.nan)[2], [box, [np.nan] * 4])


@pytest.mark.parametrize(
    ("annotations", "cause"),
    [
        ({"3": [vector(7, 0)]}, r"VID06\.json, frame 3: unknown triplet 7"),
        ({"99": []}, r"VID06\.json, frame 99: .* beyond the end"),
        ({"3": [[1, 2]]}, "frame 3: a label has 2 numbers"),
        ({"3": [vector(float("inf"), 0)]}, "frame 3: a label must hold only finite numbers"),
        ({"3": [vector(1, 0, [float("nan"), 0, 0.5, 0.5])]}, "frame 3: .* only finite numbers"),
        ({"3": [vector("1", 0)]}, "frame 3: .* only finite numbers"),
    ],
)
def test_cholect50_faults_are_named(tmp_path, annotations, cause):
    with pytest.raises(UserError, match=cause):
        read(cholect50(tmp_path, annotations))


def test_a_missing_label_file_is_named(tmp_path):
    frames(cholect50(tmp_path, {}) / "videos/VID07", [0, 1])
    with pytest.raises(UserError, match=r"VID07\.json is missing"):
        read(tmp_path)


def test_cholect45(tmp_path):
    frames(tmp_path / "data/VID01", [0, 1])
    rows = [[frame, *(int(k == 5 + frame) for k in range(100))] for frame in (0, 1)]
    write(tmp_path / "triplet/VID01.txt", "\n".join(",".join(map(str, row)) for row in rows))
    write(tmp_path / "dict/triplet.txt", "\n".join(f"{k}:tool,verb,t{k}" for k in range(101)))
    write(tmp_path / "dict/maps.txt", "\n".join(f"{k},{k % 6},0,0,0,0" for k in range(100)))
    dataset = read(tmp_path)
    assert (dataset.kind, len(dataset.action_classes)) == ("CholecT45", 100)
    assert dataset.action_classes[6] == "tool,verb,t6" and dataset.episodes[0].step is None
    assert dataset.episodes[0].action.at(np.array([0.0, 1]), np.nan).argmax(1).tolist() == [5, 6]


@pytest.mark.parametrize("as_frames", [False, True])
def test_cholec80_joins_labels_on_the_frame_in_both_distributions(tmp_path, as_frames):
    if as_frames:
        frames(tmp_path / "frames/video01", [1, 2, 3], "video01_{:06d}.png")
    else:
        save_video(tmp_path / "videos/video01.mp4", panning(60, 32, 48), fps=25)
    phases = [f"{n}\t{'Preparation' if n < 25 else 'GallbladderRetraction'}" for n in range(60)]
    write(tmp_path / "phase_annotations/video01-phase.txt", "\n".join(["Frame\tPhase", *phases]))
    header = "Frame\tHook\tGrasper\tBipolar\tScissors\tClipper\tIrrigator\tSpecimenBag"
    tools = f"{header}\n0\t1\t0\t0\t0\t0\t0\t0\n25\t0\t1\t0\t0\t0\t0\t0\n"
    write(tmp_path / "tool_annotations/video01-tool.txt", tools)
    episode = read(tmp_path).episodes[0]
    numbers = np.array([f.number for f in episode.source.frames(pytest.fail) if f.number % 25 == 0])
    clock = episode.signals.clock(numbers, None)
    assert episode.step.at(clock, None).tolist() == ["Preparation", *["GallbladderRetraction"] * 2]
    present = episode.action.at(clock, np.nan)
    assert present[:2].argmax(1).tolist() == [2, 0] and np.isnan(present[2]).all()

    write(
        tmp_path / "phase_annotations/video01-phase.txt", "Frame\tPhase\n0\tPreparation\n1\tLunch"
    )
    with pytest.raises(UserError, match=r"video01-phase\.txt, row 3: unknown phase 'Lunch'"):
        read(tmp_path)


def test_jigsaws_with_two_tasks(tmp_path):
    kinematics = np.zeros((40, 76))
    kinematics[:, 41:50] = kinematics[:, 60:69] = np.eye(3).flatten()
    kinematics[:, 57] = 0.001 * np.arange(40)  # the right tool moves a millimetre a frame
    for task, name in (("Suturing", "Suturing_B001"), ("Knot_Tying", "Knot_Tying_C002")):
        for eye in (2, 1):
            write(tmp_path / task / f"video/{name}_capture{eye}.avi", "")
        write(tmp_path / task / f"transcriptions/{name}.txt", "11 20 G1 \n21 30 G11 \n")
        write(path := tmp_path / task / f"kinematics/AllGestures/{name}.txt", "")
        np.savetxt(path, kinematics)
    episodes = read(tmp_path).episodes
    assert [(e.name, e.surgeon) for e in episodes] == [
        ("Knot_Tying_C002", "C"),
        ("Suturing_B001", "B"),
    ]
    assert episodes[0].source.name.endswith("capture1.avi")
    gestures = episodes[0].step.at(np.array([9, 10, 19, 20, 29, 30]) / 30, None)
    assert gestures.tolist() == [None, "G1", "G1", "G11", "G11", None]
    ahead = episodes[0].signals.robot.waypoints(np.array([0, 0.5]))[..., 0]
    np.testing.assert_allclose(ahead, [[10, 20, 30], [10, 20, np.nan]])

    write(tmp_path / "own.csv", "trial,start,end,step\nSuturing_B001,0,1,pull")
    reading = ReadingConfig(labels=str(tmp_path / "own.csv"))
    (own,) = read_dataset(tmp_path, lambda _: None, reading).episodes
    assert (own.step.values.tolist(), own.surgeon, own.signals.robot.tools) == (["pull"], "B", 2)

    (tmp_path / "Suturing/transcriptions/Suturing_B001.txt").unlink()
    warnings = []
    assert len(read_dataset(tmp_path, warnings.append).episodes) == 1
    assert "Suturing_B001.txt is missing" in warnings[0]


def test_rotations_are_right_handed_and_in_the_robots_axes():
    quarter = rotation_matrices(np.array([0, 0, np.pi / 2]))
    np.testing.assert_allclose(quarter @ [1, 0, 0], [0, 1, 0], atol=1e-12)
    vectors = np.array([[0, 0, 0], [0.3, -1.2, 2.0]])
    np.testing.assert_allclose(rotation_vectors(rotation_matrices(vectors)), vectors, atol=1e-9)
    poses = np.stack([quarter, rotation_matrices(np.array([0.2, 0, 0])) @ quarter])[:, None]
    robot = Kinematics(np.array([0.0, 1]), np.zeros((2, 1, 3)), poses, np.zeros((2, 1)))
    np.testing.assert_allclose(
        robot.movement(np.zeros(1), np.ones(1))[0, 0, 3:6], [0.2, 0, 0], atol=1e-9
    )


def dataset_of(kind, names, surgeons=None):
    surgeons = surgeons or [None] * len(names)
    episodes = [Episode(n, None, Signals(), s) for n, s in zip(names, surgeons, strict=True)]
    splits = next((each.splits for each in FOLDER_LAYOUTS + PUBLIC_SETS if each.name == kind), ())
    return Dataset(episodes, 1, kind, splits)


def numbers(names):
    return sorted(int(name[3:]) for name in names)


def test_cholect50s_official_splits():
    dataset = dataset_of("CholecT50", [f"VID{number:02d}" for number in range(1, 112)])
    (rdv,) = make_folds(dataset, None, [], [], pytest.fail)
    assert (len(rdv.train), numbers(rdv.val)) == (35, [8, 12, 29, 50, 78])
    assert numbers(rdv.test) == [6, 10, 14, 32, 42, 51, 73, 74, 80, 111]
    folds = make_folds(dataset, "crossval", [], [], pytest.fail)
    assert [numbers(fold.val) for fold in folds] == [[1, 4, 13, 56, 92]] * 4 + [
        [12, 22, 49, 75, 110]
    ]
    for fold in folds:
        assert numbers(fold.train + fold.val + fold.test) == numbers(rdv.train + rdv.val + rdv.test)


def test_splits_of_any_dataset_keep_videos_and_surgeons_whole():
    dataset = dataset_of("episodes", ["a1", "a2", "b1", "c1"], list("aabc"))

    def held_out_names(split=None, test=(), val=()):
        folds = make_folds(dataset, split, test, val, pytest.fail)
        assert all(sorted(f.train + f.val + f.test) == ["a1", "a2", "b1", "c1"] for f in folds)
        return [fold.test for fold in folds]

    assert held_out_names() == [["c1"]]
    assert held_out_names("louo") == [["a1", "a2"], ["b1"], ["c1"]]
    assert held_out_names("loo", val=["c1"]) == [["a1"], ["a2"], ["b1"]]
    assert held_out_names(test=["A2", "b1"]) == [["a2", "b1"]]
    for arguments, cause in [
        ({"test": ["b2"]}, "b2, which is not in the dataset"),
        ({"test": ["a1"], "val": ["a1"]}, "both --test and --val"),
        ({"test": ["a1", "a2", "b1", "c1"]}, "none to train on"),
        ({"split": "rdv"}, "Unknown split"),
    ]:
        with pytest.raises(UserError, match=cause):
            held_out_names(**arguments)


def test_velocity_reads_no_later_pose():
    position = np.array([0.0, 2, 100])[:, None, None] * np.ones((1, 1, 3))
    rotations = np.broadcast_to(np.eye(3), (3, 1, 3, 3))
    robot = Kinematics(np.array([0, 0.5, 1]), position, rotations, np.zeros((3, 1)))
    assert robot.velocity(np.array([0.2, 0.5, 0.9, 1, 5]))[:, 0, 0].tolist() == [0, 4, 4, 196, 0]


def test_the_real_datasets(real_data):
    cholect = read(real_data / "cholect50")
    assert sum(len(episode.step.start) for episode in cholect.episodes) == 1128
    class_counts = [len(set(groups)) for groups in cholect.action_groups.values()]
    assert class_counts == [100, 6, 10, 15, 26, 59]
    held_out = [e.signals.robot for e in read(real_data / "jigsaws").episodes if e.surgeon in "HI"]
    moved = np.concatenate([robot.waypoints(robot.time)[..., :3] for robot in held_out])
    assert np.nanmean(np.linalg.norm(moved, axis=2), 0) == pytest.approx(
        [3.12, 5.61, 7.68], rel=0.03
    )
