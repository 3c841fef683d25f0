"""Masks as annotation tools and public sets store them."""

import base64
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from medosjepa.core.errors import UserError
from medosjepa.core.observer import Silent, WarningRecorder
from medosjepa.datasets.masks import shapes
from medosjepa.datasets.masks.reading import holds_masks, read_masks
from medosjepa.datasets.readers.detect import read_dataset

WIDTH, HEIGHT = 24, 16
SIZE = {"width": WIDTH, "height": HEIGHT}
# Not symmetric, so that runs along the wrong axis show.
HOOK = np.uint8([[1, 1, 1], [0, 0, 1]])


def write(name, content=None):
    """Writes text, JSON or an image below set/. By default it is a picture."""
    path = Path("set", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    content = np.zeros((HEIGHT, WIDTH, 3), np.uint8) if content is None else content
    if isinstance(content, np.ndarray):
        content = Image.fromarray(content)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def read():
    assert holds_masks(Path("set"))
    recorder = WarningRecorder(Silent())
    # A loader's workers are sent the dataset.
    data = pickle.loads(pickle.dumps(read_masks(Path("set"), recorder)))
    for row, counts in enumerate(data.pixel_counts.tolist()):
        assert np.bincount(data.mask(row).ravel(), minlength=256)[: len(counts)].tolist() == counts
    return data, " ".join(recorder.warnings)


def painted(*boxes):
    """A mask of (value, left, top, right, bottom), each over the last."""
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for value, left, top, right, bottom in boxes:
        mask[top:bottom, left:right] = value
    return mask


def outline(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def coco(*annotations, names=("12_1.png",)):
    """The first picture has the annotations, each a category and a segmentation."""
    return {
        "images": [{"id": 9 - n, "file_name": name, **SIZE} for n, name in enumerate(names)],
        "categories": [{"id": 3, "name": "liver"}, {"id": 7, "name": "hook"}],
        "annotations": [
            {"id": 1, "image_id": 9, "category_id": category, "segmentation": segmentation}
            | {"bbox": [0, 0, 6, 6]}
            for category, segmentation in annotations
        ],
    }


def compressed(mask):
    encoded = rle.encode(np.asfortranarray(mask))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def cvat(shapes, name="12_1.png", attributes=""):
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("liver", "hook"))
    return (
        f"<annotations><version>1.1</version><meta><job><labels>{labels}<label><name>phase</name>"
        f'<type>tag</type></label></labels></job></meta><image id="0" name="{name}" {attributes} '
        f'width="{WIDTH}" height="{HEIGHT}">{shapes}</image></annotations>'
    )


def labelme(*shapes, **more):
    keys = ("label", "shape_type", "points", "mask")
    listed = [dict(zip(keys, shape, strict=False)) for shape in shapes]
    return {
        "shapes": listed,
        "imagePath": "12_1.png",
        "imageWidth": WIDTH,
        "imageHeight": HEIGHT,
    } | more


LIVER = (3, [outline(2, 2, 12, 10)])
CVAT_LIVER = '<polygon label="liver" points="2,2;12,2;12,10;2,10" z_order="0"/>'
YOLO_ROW = "0 0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75\n"


def test_coco_has_polygons_and_runs_with_the_smaller_on_top():
    write("images/12_1.png")
    write("images/15_1.png")
    content = coco(
        (7, [outline(10, 4, 14, 6), outline(16, 4, 18, 6), [1, 1, 2, 2]]),
        LIVER,
        (7, compressed(painted((1, 20, 10, 23, 15)))),
        (3, {"size": [HEIGHT, WIDTH], "counts": [14, 2, 14, 2, 22 * HEIGHT]}),
        names=["12_1.png", "C:\\study\\15_1.png", "16_1.png"],
    )
    write("annotations.json", content)
    data, warnings = read()
    assert (data.format, data.classes) == ("COCO", ["background", "liver", "hook"])
    assert data.values is None
    hooks = [(2, 10, 4, 14, 6), (2, 16, 4, 18, 6), (2, 20, 10, 23, 15)]
    assert (data.mask(0) == painted((1, 2, 2, 12, 10), (1, 0, 14, 2, 16), *hooks)).all()
    assert not data.mask(1).any()
    assert "1 annotated picture(s) not found, such as 16_1.png" in warnings


@pytest.mark.parametrize(
    ("file", "picture"),
    [
        ("annotations/instances_{}.json", "images/{}/a.png"),
        ("{}/_annotations.coco.json", "{}/a.png"),
    ],
)
def test_each_coco_split_has_its_own_pictures_and_ids(file, picture):
    for split, number in (("train", 3), ("val", 7)):
        content = coco((number, LIVER[1]), names=["a.png"])
        write(file.format(split), content)
        write(picture.format(split))
    write("boxes.json", coco((3, []), names=["train/a.png"]))
    data, warnings = read()
    assert [path.parent.name for path in data.images] == ["train", "val"]
    assert data.pixel_counts[:, 1:].tolist() == [[80, 0], [0, 80]]
    assert "1 file(s) without outlines" in warnings


def test_roboflows_project_is_no_class_and_its_hashes_are_no_patients():
    names = ["12_1_png.rf.0a1b.jpg", "12_2_png.rf.77ff.jpg"]
    content = coco(LIVER, names=names)
    content["categories"] = [
        {"id": 0, "name": "organs", "supercategory": "none"},
        {"id": 3, "name": "liver", "supercategory": "organs"},
    ]
    write("train/_annotations.coco.json", content)
    for name in names:
        write(f"train/{name}")
    data, warnings = read()
    assert (data.classes, data.patients, warnings) == (["background", "liver"], {"12": [0, 1]}, "")


def test_a_box_without_an_outline_is_unknown_beneath_other_objects():
    write("12_1.png")
    write("all.json", coco(LIVER, (7, [])))
    write("train.json", coco(LIVER, (7, [])))
    data, warnings = read()
    assert (data.mask(0) == painted((255, 0, 0, 6, 6), (1, 2, 2, 12, 10))).all()
    assert "a box and no outline" in warnings


def test_another_patients_frame_does_not_stand_in_for_a_missing_one():
    write("images/bert/1.png")
    write("a.json", coco(LIVER, names=["anna/1.png", "bert/1.png"]))
    data, warnings = read()
    assert data.patients == {"bert": [0]}
    assert not data.mask(0).any()
    assert "anna/1.png" in warnings


@pytest.mark.parametrize(
    ("name", "attributes", "picture"),
    [
        ("12_1.png", "", "images/12_1.png"),
        ("images/12_1.png", "", "images/default/images/12_1.png"),
        ("frame_000001", 'subset="Test"', "images/Test/frame_000001.PNG"),
    ],
)
def test_cvat_has_four_shapes_in_z_order(name, attributes, picture):
    write(picture)
    write("images/Train/frame_000001.PNG")
    text = (
        '<box label="hook" xtl="8" ytl="4" xbr="14" ybr="6" rotation="90" z_order="1"/>'
        f'{CVAT_LIVER}<polyline label="hook" points="0,0;5,5"/>'
        '<mask label="hook" rle="0, 3, 2, 1" left="0" top="14" width="3" height="2"/>'
        '<ellipse label="clip" cx="19" cy="8" rx="6" ry="2" rotation="90"/>'
    )
    write("annotations.xml", cvat(text, name, attributes))
    data, warnings = read()
    assert (data.format, data.classes) == ("CVAT", ["background", "liver", "hook", "clip"])
    assert data.images == [Path("set", picture)]
    expected = painted((1, 2, 2, 12, 10), (2, 10, 2, 12, 8))
    expected[14:, :3] = 2 * HOOK
    mask = data.mask(0)
    assert (mask[:, :16] == expected[:, :16]).all()
    assert data.pixel_counts[0, 3] == pytest.approx(np.pi * 6 * 2, rel=0.1)
    assert (mask[3, 19], mask[8, 22]) == (3, 0)
    assert "polyline shapes" in warnings


def test_cvat_turns_a_box_clockwise():
    write("12_1.png")
    box = '<box label="hook" xtl="4" ytl="7" xbr="20" ybr="9" rotation="45"/>'
    write("annotations.xml", cvat(CVAT_LIVER + box))
    mask = read()[0].mask(0)
    assert (mask[12, 16], mask[3, 16]) == (2, 0)


def test_labelme_has_a_later_shape_on_top():
    png = io.BytesIO()
    Image.fromarray(HOOK).save(png, "PNG")
    content = labelme(
        ("hook", "rectangle", [[5, 5], [0, 0]]),
        ("Liver", None, [[2, 2], [11, 2], [11, 9], [2, 9]]),
        ("__ignore__", "rectangle", [[20, 0], [30, 1]]),
        ("hook", "mask", [[0, 14], [2, 15]], base64.b64encode(png.getvalue()).decode()),
        ("liver", "circle", [[19, 10], [19, 13]]),
        ("tip", "point", [[1, 1]]),
        imagePath="..\\old name.png",
    )
    write("anna/1.json", content)
    write("anna/1.png")
    write("anna/2.png")
    data, warnings = read()
    assert (data.format, data.classes) == ("LabelMe", ["background", "hook", "Liver"])
    assert data.patients == {"anna": [0]}
    expected = painted((1, 0, 0, 6, 6), (2, 2, 2, 12, 10), (255, 20, 0, 24, 2))
    expected[14:, :3] = HOOK
    rows, columns = np.indices(expected.shape)
    expected[np.hypot(rows - 10, columns - 19) < 3.5] = 2
    assert (data.mask(0) == expected).all()
    assert "2.png" in warnings
    assert "point shapes" in warnings


@pytest.mark.parametrize(
    ("file", "names", "folder", "classes"),
    [
        ("data.yaml", "names: [liver, no]", "{kind}/{split}", ["liver", "no"]),
        ("set.yml", "names:\n  1: hook\n  0: liver", "{split}/{kind}", ["liver", "hook"]),
        ("classes.txt", "liver\nhook\n", "{kind}/{split}", ["liver", "hook"]),
        ("notes.md", "", "{kind}/{split}", ["0", "1"]),
    ],
)
def test_yolo_counts_classes_from_0_with_the_smaller_on_top(file, names, folder, classes):
    write(file, names)
    for split, name in (("train", "12_1"), ("val", "15_1"), ("test", "16_1")):
        write(f"{folder.format(kind='images', split=split)}/{name}.jpg")
    labels = folder.format(kind="labels", split="train")
    write(f"{labels}/12_1.txt", "1 0.5 0.5 0.875 0.5 0.875 0.625 0.5 0.625\n\n" + YOLO_ROW)
    write(f"{labels}/12_2.txt", YOLO_ROW)
    data, warnings = read()
    assert (data.format, data.classes) == ("YOLO", ["background", *classes])
    assert data.patients == {"12": [0], "15": [1]}
    assert (data.mask(0) == painted((1, 6, 4, 19, 13), (2, 12, 8, 22, 11))).all()
    assert not data.mask(1).any()
    for name in ("12_2.txt", "15_1.jpg", "16_1.jpg"):
        assert name in warnings


@pytest.mark.parametrize("palette", [[0, 0, 0, 9, 200, 9], [0, 0, 0, 128, 128, 128]])
def test_a_palettes_index_is_the_line_of_its_name(palette):
    expected = painted((1, 2, 2, 12, 10), (255, 0, 0, 2, 2))
    mask = Image.fromarray(expected)
    mask.putpalette(palette + [255] * 762)
    write("JPEGImages/12_1.jpg")
    write("SegmentationClass/12_1.png", mask)
    write("class_names.txt", "_background_\nliver")
    data, _ = read()
    assert (data.format, data.classes, data.values) == (
        "PASCAL VOC",
        ["background", "liver"],
        [0, 1],
    )
    assert (data.mask(0) == expected).all()


def test_a_label_map_names_colours_as_red_green_blue():
    expected = painted((1, 2, 2, 12, 10), (2, 0, 0, 2, 2))
    write("JPEGImages/12_1.png")
    write("SegmentationClass/12_1.png", np.uint8([[9, 9, 9], [200, 0, 1], [1, 0, 200]])[expected])
    write("labelmap.txt", "# label:color\nliver:200,0,1::\nbackground:9,9,9::\nhook:1,0,200::\n")
    data, _ = read()
    assert (data.classes, data.values) == (["background", "liver", "hook"], None)
    assert (data.mask(0) == expected).all()
    for text, message in [
        ("background:9,9,9::\nliver:200,0,1::", "holds the colour #0100c8"),
        ("liver:200,0,1::\nhook:200,0,1::", "row 2: hook has the colour of liver"),
        ("liver:300,0,1::", "row 1: write a name and its colour"),
    ]:
        write("labelmap.txt", text)
        with pytest.raises(UserError, match=message):
            read()


def test_cholecseg8k_is_read_from_its_watershed_masks():
    regions = painted((1, 2, 2, 12, 10), (2, 0, 0, 2, 2), (3, 20, 0, 22, 2), (4, 22, 0, 24, 2))
    for clip in ("video01/video01_00080", "video01/video01_00160", "video09/video09_00832"):
        write(f"{clip}/frame_80_endo.png")
        write(f"{clip}/frame_80_endo_mask.png")
        levels = np.uint8([50, 21, 0, 255, 35])[regions]
        write(f"{clip}/frame_80_endo_watershed_mask.png", np.dstack([levels] * 3))
    data, warnings = read()
    assert data.patients == {"video01": [0, 1], "video09": [2]}
    assert data.classes[:3] == ["background", "abdominal wall", "liver"]
    assert data.values[:3] == [50, 11, 21]
    assert (data.mask(2) == np.uint8([0, 2, 255, 255, 255])[regions]).all()
    assert "such as 35" in warnings


def test_endovis2017_joins_the_instruments_of_one_type():
    boxes = {
        "Left_Large_Needle_Driver": (10, 0, 0, 4, 4),
        "Large_Needle_Driver_Right": (30, 8, 0, 10, 4),
        "Other": (40, 0, 8, 4, 10),
    }
    for frame in ("left_frames/frame000", "left_frames/frame001", "right_frames/frame000"):
        write(f"instrument_dataset_3/{frame}.png")
    for name, box in boxes.items():
        write(f"instrument_dataset_3/ground_truth/{name}_labels/frame000.png", painted(box))
    write("instrument_dataset_3/ground_truth/Other_labels/frame001.png", painted())
    data, warnings = read()
    assert data.classes == ["background", "Large Needle Driver", "Other"]
    assert data.patients == {"instrument_dataset_3": [0]}
    assert (data.mask(0) == painted((1, 0, 0, 4, 4), (1, 8, 0, 10, 4), (2, 0, 8, 4, 10))).all()
    assert "without a mask for each instrument" in warnings


def test_the_black_border_of_an_endovis_frame_is_unknown():
    write("left_frames/frame000.png", Image.new("1", (1920, 1080)))
    write("ground_truth/Other_labels/frame000.png", Image.new("1", (1920, 1080), 1))
    data, _ = read()
    assert data.pixel_counts.tolist() == [[0, 1280 * 1024]]
    assert data.mask(0)[27:29, 319:321].tolist() == [[255, 255], [255, 1]]


def runs(counts, size=(HEIGHT, WIDTH)):
    return coco((3, {"size": size, "counts": counts}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": json.dumps(coco(LIVER))[:-9]}, r"a\.json is not as COCO writes it"),
        ({"a.json": coco((4, LIVER[1]))}, "category 4, which is not listed"),
        ({"a.json": coco((3, []))}, "has boxes, and no outlines"),
        ({"a.json": coco((3, [outline(0, 0, 1e12, 5)]))}, "over 1,000,000 pixels long"),
        ({"a.json": coco((3, [outline(0, 0, np.nan, 5)]))}, "not finite"),
        ({"a.json": runs([5, 5])}, r"12_1\.png in .*a\.json.*do not add up"),
        ({"a.json": runs("55")}, "counts are damaged"),
        ({"a.json": runs("5o")}, "counts are damaged"),
        ({"a.json": runs([384], (WIDTH, HEIGHT))}, "it is 16x24, and its picture is 24x16"),
        ({"a.json": coco(LIVER, names=["b.png"])}, r"None of the 1 annotated .* b\.png"),
        ({"a.json": coco(LIVER), "b.json": coco((7, LIVER[1]))}, "one set of shapes in"),
        ({"a.json": coco(LIVER), "train/12_1.png": None}, "which may be"),
        ({"a.json": coco(*[LIVER] * 4)}, "4 shapes in 12_1.png, and the limit is 3"),
        ({"a.json": labelme(imageWidth=48)}, r"as 48x16, and .*12_1\.png is 24x16"),
        ({"a.json": labelme(("a", "mask", [[0, 0], [2, 1]], "AAAA"))}, "not a whole PNG"),
        ({"a.json": labelme(("", "circle", [[0, 0], [2, 1]]))}, "class without a name"),
        ({"a.json": labelme(("a", "spline", [[0, 0]]))}, "shape_type spline is unknown"),
        ({"a.xml": cvat('<polygon label="liver" />')}, "lacks 'points'"),
        (
            {
                "a.xml": cvat(
                    '<mask label="a" rle="1" left="0" top="0" width="99999" height="99999"/>'
                )
            },
            "over the limit",
        ),
        ({"labels/12_1.txt": "0 2 2 12 2 12 10"}, "row 1: its corners are not fractions"),
        ({"labels/12_1.txt": YOLO_ROW + "0 0.1 0.1 0.2"}, "row 2, is not as YOLO"),
        ({"labels/12_1.txt": "0 0.5 0.5 0.2 0.2"}, "has boxes, and no outlines"),
        ({"labels/12_1.txt": YOLO_ROW, "a.yaml": "names: {1: a}"}, "0 is not the number of a"),
        ({"labels/12_1.txt": YOLO_ROW, "a.yaml": "names: [a"}, r"a\.yaml is not as YOLO"),
        ({"labels/12_1.txt": YOLO_ROW, "a.yaml": f"names: {[*range(200)]}"}, "limit is 100"),
    ],
)
def test_what_could_be_misread_is_refused_by_name(files, message, monkeypatch):
    monkeypatch.setattr(shapes, "MAX_SHAPES", 3)
    write("images/12_1.png")
    for name, content in files.items():
        write(name, content)
    with pytest.raises(UserError, match=message):
        read()


def test_labels_over_time_are_still_read_beside_masks():
    for number in (1, 2):
        write(f"images/frame_{number}.png")
    tag = '<tag label="dissect" />'
    write("annotations.xml", cvat(tag, "frame_1.png"))
    assert not holds_masks(Path("set"))
    write("annotations.xml", cvat(tag + CVAT_LIVER, "frame_1.png"))
    assert holds_masks(Path("set"))
    assert read_dataset(Path("set"), Silent().warn).episodes[0].step is not None
    write("case01.mp4", "")
    assert holds_masks(Path("set"))
    write("phases.xlsx", "")
    assert not holds_masks(Path("set"))


def test_a_second_format_is_named_and_a_loop_of_links_ends():
    write("images/12_1.png")
    write("a.json", coco(LIVER))
    write("labels/12_1.txt", YOLO_ROW)
    Path("set/images/up").symlink_to("..")
    data, warnings = read()
    assert len(data.images) == 1
    assert "is read as COCO, so its YOLO masks" in warnings
