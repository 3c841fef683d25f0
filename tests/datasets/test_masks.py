"""The reader of images/ and masks/: every way to store classes, and what it refuses."""

from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image

from medosjepa.core.errors import UserError
from medosjepa.core.observer import Silent, WarningRecorder
from medosjepa.datasets.masks.reading import holds_masks, read_masks
from medosjepa.datasets.readers.detect import read_dataset

COLOURS = np.array([[0, 0, 0], [0, 0, 200], [255, 255, 255]], np.uint8)
CLASSES = np.tile(np.repeat(np.uint8([0, 1, 2, 2]), 16), (64, 1))  # upright stripes


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    return image


def save_pair(root, name, mask, suffix=".png", **options):
    for folder in ("images", "masks"):
        (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (64, 64)).save(root / "images" / f"{name}.jpg")
    image = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
    image.save(root / "masks" / f"{name}{suffix}", **options)


def read(root, max_frames=500):
    recorder = WarningRecorder(Silent())
    data = read_masks(root, recorder, max_frames)
    data.require_patients()
    return data, " ".join(recorder.warnings)


@pytest.mark.parametrize(
    ("mask", "suffix", "classes"),
    [
        (CLASSES * 3, ".png", ["0", "3", "6"]),
        (CLASSES.astype(np.uint16) * 300, ".png", ["0", "300", "600"]),
        (np.dstack([CLASSES] * 3), ".BMP", ["0", "1", "2"]),
        (with_palette(CLASSES, COLOURS), ".png", ["0", "1", "2"]),
        (with_palette(CLASSES, 0 * COLOURS), ".png", ["0", "1", "2"]),
        (COLOURS[CLASSES], ".tif", ["#000000", "#0000c8", "#ffffff"]),
        (
            Image.fromarray(COLOURS[CLASSES]).convert("RGBA"),
            ".png",
            ["#000000", "#0000c8", "#ffffff"],
        ),
        (COLOURS[CLASSES], ".webp", ["#000000", "#0000c8", "#ffffff"]),
    ],
)
def test_every_encoding_gives_the_same_classes(tmp_path, mask, suffix, classes):
    for name in ("a_1", "b_1"):
        save_pair(tmp_path, name, mask, suffix, lossless=True)
    data, warnings = read(tmp_path)
    assert data.classes == classes
    assert all((data.mask(row) == CLASSES).all() for row in (0, 1))
    assert not warnings


def test_255_is_unknown_unless_it_is_the_only_foreground(tmp_path):
    for name in ("a_1", "b_1"):
        save_pair(tmp_path, name, np.uint8([0, 255, 255])[CLASSES])
    data, warnings = read(tmp_path)
    assert data.classes == ["0", "255"]
    assert "read as a class" in warnings
    save_pair(tmp_path, "b_1", CLASSES)
    save_pair(tmp_path, "c_1", np.full_like(CLASSES, 255))
    data, warnings = read(tmp_path)
    assert data.classes == ["0", "1", "2"]
    assert (data.mask(0)[:, 16:] == 255).all()
    assert list(data.patients) == ["a", "b"]
    assert "1 file(s) wholly unknown" in warnings


def test_renumbered_palettes_are_read_by_colour(tmp_path):
    save_pair(tmp_path, "a_1", with_palette(CLASSES, COLOURS))
    save_pair(tmp_path, "b_1", with_palette(2 - CLASSES, COLOURS[::-1]))
    data, warnings = read(tmp_path)
    assert all((data.mask(row) == CLASSES).all() for row in (0, 1))
    assert "palettes differ" in warnings


def test_files_are_paired_and_grouped_in_any_case_and_strays_are_named(tmp_path):
    for name in ("Case_1_10", "case_1_2", "case_1_3", "case_2_1", "snapshot", "x_1", "y_1"):
        save_pair(tmp_path, name, CLASSES)
    (tmp_path / "masks/case_2_1.png").rename(tmp_path / "masks/CASE_2_1_mask.PNG")
    (tmp_path / "masks/x_1.png").unlink()
    (tmp_path / "images/y_1.jpg").unlink()
    (tmp_path / "masks").rename(tmp_path / "Masks")
    (tmp_path / "classes.csv").write_text("0,background\n")
    assert holds_masks(tmp_path)
    data, warnings = read(tmp_path, max_frames=2)
    assert data.patients == {"case_1": [0, 1], "case_2": [2], "snapshot": [3]}
    assert [path.stem for path in data.images[:2]] == ["case_1_2", "Case_1_10"]
    for part in ("x_1.jpg", "y_1.png", "snapshot.jpg, are not named PATIENT_FRAME"):
        assert part in warnings
    with pytest.raises(UserError, match="holds segmentation masks"):
        read_dataset(tmp_path, pytest.fail)
    (tmp_path / "classes.mp4").touch()  # the CSV is now an episode's
    assert not holds_masks(tmp_path)


@pytest.mark.parametrize(
    ("name", "mask", "options", "message"),
    [
        ("b_1", CLASSES, {"format": "JPEG"}, "lossy"),
        ("b_1", CLASSES, {"format": "WEBP"}, "lossy"),
        ("b_1", CLASSES, {"format": "TIFF", "compression": "jpeg"}, "lossy"),
        ("b_1", CLASSES[:32], {}, "is 64x32, and its image is 64x64"),
        ("b_1", np.arange(4096).reshape(64, 64).astype(np.uint8), {}, "256 values"),
        ("b_1", COLOURS[CLASSES], {}, "Save all masks in one way"),
        ("b_1", Image.new("RGBA", (64, 64)), {}, "transparent"),
        ("a_2", CLASSES, {}, "1 patient"),
        ("a_1", CLASSES, {"suffix": ".bmp"}, "are of one frame"),
        ("a_1", 0 * CLASSES, {}, "fewer than two classes"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, name, mask, options, message):
    save_pair(tmp_path, "a_1", CLASSES)
    save_pair(tmp_path, name, mask, **options)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("place", "text", "stored"),
    [
        ("class_names.txt", "_background_\nliver\nhook\nclip", [0, 1, 2, 3]),
        (
            "class_names.txt",
            "__ignore__\r\n_background_\r\nliver\r\nhook\r\nclip\r\n",
            [0, 1, 2, 3],
        ),
        ("masks/class_names.txt", "\ufeffliver\n\nhook\nBackground\nclip\n\n", [3, 0, 2, 4]),
        ("class_names.txt", "50 background\n21: liver\n32,hook\n7\tclip\n", [50, 21, 32, 7]),
    ],
)
def test_a_list_names_the_numbers_and_the_background_comes_first(tmp_path, place, text, stored):
    for name in ("a_1", "b_1"):
        save_pair(tmp_path, name, np.uint8(stored)[CLASSES])
    (tmp_path / place).write_bytes(text.encode())
    data, warnings = read(tmp_path)
    assert data.classes == ["background", "liver", "hook", "clip"]
    assert data.values == stored
    assert (data.mask(1) == CLASSES).all()
    assert data.pixel_counts.tolist() == [[1024, 1024, 2048, 0]] * 2
    assert not warnings


def test_a_list_of_two_names_fits_binary_masks_and_no_others(tmp_path):
    save_pair(tmp_path, "a_1", np.uint8([0, 255, 255])[CLASSES])
    (tmp_path / "class_names.txt").write_text("background\ntool\n")
    data = read_masks(tmp_path, Silent())
    assert data.values == [0, 255]
    assert (data.mask(0) == (CLASSES > 0)).all()
    save_pair(tmp_path, "a_1", CLASSES)
    with pytest.raises(UserError, match=r"a_1\.png holds 2, which .*class_names\.txt does not"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("names", "patients", "refusal"),
    [
        ("anna/1 anna/2 Bert/1", {"anna": [0, 1], "Bert": [2]}, ""),
        ("train/c1/clip1_1 val/c1/clip2_1 val/c2/clip1_1", {"c1": [0, 1], "c2": [2]}, ""),
        ("train/12_1 val/12_2 val/15_1", {"12": [0, 1], "15": [2]}, ""),
        ("study/12_1 study/15_1", {"12": [0], "15": [1]}, ""),
        ("video1_80/1 video1_160/1 video2_0/1", {"video1": [0, 1], "video2_0": [2]}, ""),
        ("anna/1 anna/2", {"anna": [0, 1]}, "1 patient"),
        ("batch1/12_1 batch2/12_2", {"batch1": [0], "batch2": [1]}, "like one patient's"),
        ("1 2", {"1": [0], "2": [1]}, "whether they are of one patient"),
    ],
)
def test_folders_tell_patients_and_only_a_split_needs_them(tmp_path, names, patients, refusal):
    for name in names.split():
        save_pair(tmp_path, name, CLASSES)
    data = read_masks(tmp_path, Silent())
    assert data.patients == patients
    with pytest.raises(UserError, match=refusal) if refusal else nullcontext():
        data.require_patients()


def test_labels_counts_pixels_and_writes_a_row_a_picture(command, tmp_path):
    root = tmp_path / "set"
    save_pair(root, "a_1", CLASSES)
    save_pair(root, "a_2", np.uint8([0, 255, 0])[CLASSES])
    result = command.json("labels", root, "--out", "read.csv")
    assert (result["format"], result["pictures"]) == ("images and masks", 2)
    assert result["patients"] == {"a": 2}
    assert result["classes"][0] == {"name": "0", "share": 0.5, "pictures": 2}
    assert result["classes"][2] == {"name": "2", "share": 0.25, "pictures": 1}
    assert result["unknown_share"] == 0.125
    assert "No patients can be held out" in result["warnings"][-1]
    assert (tmp_path / "read.csv").read_text("utf-8-sig").splitlines() == [
        "picture,patient,unknown_pixels,pixels_0,pixels_1,pixels_2",
        "images/a_1.jpg,a,0,1024,1024,2048",
        "images/a_2.jpg,a,1024,3072,0,0",
    ]
    assert "2 picture(s) of 1 patient(s)" in command("labels", root, "--out", "read.csv").stdout


def test_a_truncated_mask_is_refused(tmp_path):
    save_pair(tmp_path, "a_1", CLASSES)
    path = tmp_path / "masks/a_1.png"
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(UserError, match="damaged"):
        read(tmp_path)


def test_binary_masks_saved_in_two_ways_are_refused(tmp_path):
    save_pair(tmp_path, "a_1", np.uint8(CLASSES > 1))
    save_pair(tmp_path, "b_1", Image.fromarray(CLASSES > 1))
    with pytest.raises(UserError, match=r"b_1\.png holds 255 and other masks hold 1"):
        read(tmp_path)


def test_a_white_class_is_warned_of_and_clips_of_one_video_are_one_patient(tmp_path):
    for name in ("video01_00080_frame_0", "video01_00160_frame_0", "case_1_5", "case_2_5"):
        save_pair(tmp_path, name, np.uint8([0, 127, 255])[CLASSES])
    save_pair(tmp_path, "case_2-6", np.uint8([0, 127, 255])[CLASSES])
    data, warnings = read(tmp_path)
    assert "50% of the pixels are 255" in warnings
    sizes = {patient: len(rows) for patient, rows in data.patients.items()}
    assert sizes == {"case_1": 1, "case_2": 2, "video01": 2}


@pytest.mark.parametrize("name", ["{}", "frame{:03d}", "img-{}a"])
def test_numbered_frames_are_not_taken_for_as_many_patients(tmp_path, name):
    for number in (1, 2):
        save_pair(tmp_path / "frames", name.format(number), CLASSES)
        save_pair(tmp_path / "patients", f"patient{number}", CLASSES)
    with pytest.raises(UserError, match="whether they are of one patient"):
        read(tmp_path / "frames")
    assert read(tmp_path / "patients")[0].patients == {"patient1": [0], "patient2": [1]}
