import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import medosjepa
from medosjepa.training.saving import save_weights
from medosjepa.video.images import read_image
from medosjepa.weights.store import read_card

from ..samples import save_image, save_video, texture

ARRAYS = ("embedding", "source", "frame", "time")
FPS = 2


def shot(seed):
    return texture(40, 64, seed)


@pytest.fixture(scope="module")
def encoded(tmp_path_factory, run):
    """Videos of six still shots, two seconds each. Shot 3 is at 6 s of one and 2 s of the other."""
    folder = tmp_path_factory.mktemp("search")
    for name, seeds in {"a.mp4": range(6), "día 2/b@c.mp4": [10, 3, 12, 13, 14, 15]}.items():
        frames = [shot(seed) for seed in seeds for _ in range(2 * FPS)]
        save_video(folder / "archive" / name, frames, FPS)
    for side, number in [("left", 7), ("left", 9), ("right", 7), ("right", 9)]:
        save_image(folder / f"archive/frames/{side}_{number}.png", shot(len(side) * 10 + number))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        medosjepa.encode("archive", model=run, fps=1, folder_fps=1, out="all.npz", device="cpu")
    return folder


@pytest.fixture(autouse=True)
def _own_copy(_own_folder, encoded):
    shutil.copytree(encoded, ".", dirs_exist_ok=True)
    save_image(Path("query.png"), shot(3))


def shots_found(result):
    """The first two matches' sources and shots."""
    return {(Path(match.source).name, int(match.time // 2)) for match in result.matches[:2]}


BOTH = {("a.mp4", 3), ("b@c.mp4", 1)}


def tile(sheet, index):
    """A thumbnail, at the size of a shot."""
    left, top = 8 + index % 4 * 328, 8 + index // 4 * 252
    return read_image(Path(sheet))[top + 2 : top + 200 : 5, left + 2 : left + 320 : 5].astype(int)


def without_record(name="old.npz", save=np.savez, **changes):
    stored = np.load("all.npz")
    save(name, **{array: stored[array] for array in ARRAYS} | changes)
    return name


def test_a_picture_finds_each_moment_once_and_the_sheet_shows_them(command, device):
    result = command.json("search", "query.png", "--in", "all.npz", "--gap", 2, "--device", device)
    first, second, third, *_ = matches = result["matches"]
    assert list(first) == ["source", "frame", "time", "similarity"]
    assert {(m["source"], m["time"] // 2) for m in (first, second)} == {
        ("archive/a.mp4", 3),
        ("archive/día 2/b@c.mp4", 1),
    }
    assert first["frame"] == first["time"] * FPS
    assert second["similarity"] > 0.95 > third["similarity"]
    assert matches == sorted(matches, key=lambda match: -match["similarity"])
    assert result["rows"] == 28 and not result["warnings"]
    differences = [np.abs(tile(result["out"], index) - shot(3)).mean() for index in range(4)]
    assert max(differences[:3]) < 6 < differences[3]


@pytest.mark.parametrize(
    "query", ["archive/a.mp4@0:06", "a.mp4@6", "./archive/a.mp4 @ 0:00:06,2", "a.mp4@6.1s"]
)
def test_a_stored_moment_needs_no_model(query):
    result = medosjepa.search(query, without_record(), gap=2)
    assert shots_found(result) == BOTH and result.query_time == 6


def test_other_videos_leaves_out_the_querys_own(command):
    shown = command("search", "b@c.mp4@3", "--in", "all.npz", "--other-videos", "--top", 1).stdout
    assert shown.splitlines()[0].split()[1] in ("archive/a.mp4@0:06", "archive/a.mp4@0:07")


def test_other_videos_leaves_out_the_folder_of_a_picture(run):
    for number in (1, 2):
        save_image(Path(f"case/{number}.png"), shot(number))
    medosjepa.encode(["case", "query.png"], model=run, folder_fps=1, out="few.npz")
    matches = medosjepa.search("case/1.png", "few.npz", other_videos=True).matches
    assert [match.source for match in matches] == ["query.png"]


def test_a_moment_of_a_new_video_is_embedded():
    save_video(Path("new.mp4"), [shot(99), shot(3), shot(98)], 1)
    result = medosjepa.search("new.mp4@0:01", "all.npz")
    assert shots_found(result) == BOTH and result.query_time == 1


def test_a_series_of_frames_is_queried_and_shown():
    by_time = medosjepa.search("archive/frames/right_*@9", "all.npz", top=1)
    by_picture = medosjepa.search("archive/frames/right_9.png", "all.npz", top=1)
    assert by_time.matches == by_picture.matches
    assert (by_time.matches[0].source, by_time.matches[0].frame) == ("archive/frames/right_*", 9)
    assert np.abs(tile(by_time.out, 1) - shot(59)).mean() < 6


def test_the_sources_are_found_from_another_folder_or_else_named(tmp_path, monkeypatch):
    old = without_record()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert not medosjepa.search("a.mp4@6", f"../{old}").warnings
    shutil.rmtree("../archive")
    assert not medosjepa.search("a.mp4@6", "../all.npz").warnings  # where it was encoded
    with pytest.warns(match=r"sheet lacks 2 frame\(s\).*does not exist"):
        assert shots_found(medosjepa.search("a.mp4@6", f"../{old}", top=2)) == BOTH


@pytest.mark.parametrize("features", ["cls", "patch-mean"])
def test_older_embeddings_take_a_model_and_reveal_their_features(run, features):
    medosjepa.encode("archive", model=run, fps=1, folder_fps=1, out="all.npz", features=features)
    expected = medosjepa.search("query.png", "all.npz").matches
    with pytest.raises(medosjepa.UserError, match="Give that with --model"):
        medosjepa.search("query.png", without_record())
    assert medosjepa.search("query.png", "old.npz", model=run).matches == expected


def test_another_model_is_refused_with_or_without_a_record(run):
    card = read_card(run)
    save_weights(Path("other.safetensors"), medosjepa.MCJEPA(card.model), card)
    for file, model, cause in [
        ("all.npz", "other.safetensors", "is another model"),
        (without_record(), "other.safetensors", "does not give the rows"),
        ("old.npz", "starter-1", "gives 192 values, and old.npz has 32"),
    ]:
        with pytest.raises(medosjepa.UserError, match=cause):
            medosjepa.search("query.png", file, model=model)
    shutil.rmtree("archive")
    with pytest.warns() as caught:
        medosjepa.search("query.png", "old.npz", model=run)
    assert "taken on trust" in str(caught[0].message)


def test_a_model_that_has_moved_or_trained_on_is_named(run):
    shutil.copytree(run, "mine")
    medosjepa.encode("archive", model="mine", fps=1, folder_fps=1, out="all.npz")
    Path("mine").rename("moved")
    with pytest.raises(medosjepa.UserError, match="If it has moved, give --model"):
        medosjepa.search("query.png", "all.npz")
    assert shots_found(medosjepa.search("query.png", "all.npz", model="moved")) == BOTH
    card = read_card(run)
    save_weights(Path("mine/model.safetensors"), medosjepa.MCJEPA(card.model), card)
    with pytest.raises(medosjepa.UserError, match="has changed since"):
        medosjepa.search("query.png", "all.npz")


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows,
        lambda rows: rows.astype(np.float16),
        lambda rows: np.asfortranarray(rows.astype(">f8")),
        lambda rows: rows / np.linalg.norm(rows, axis=1, keepdims=True),
    ],
    ids=["same", "half", "fortran", "unit"],
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_file_that_was_shuffled_and_saved_again_gives_the_same_moments(change, save):
    stored = np.load("all.npz")
    order = np.random.default_rng(0).permutation(28)
    arrays = {name: stored[name][order] for name in ARRAYS}
    arrays["embedding"] = change(arrays["embedding"])
    save("again.npz", **arrays, record=stored["record"], mine=np.array([{}]))
    result = medosjepa.search("query.png", "again.npz", top=2)
    assert shots_found(result) == BOTH and result.matches[1].similarity > 0.95
    assert not result.warnings


def test_rows_that_are_not_finite_are_left_out():
    rows = np.load("all.npz")["embedding"]
    rows[0, 0], rows[1, 0] = np.nan, np.inf
    with pytest.warns(match="Left out 2 row"):
        result = medosjepa.search("a.mp4@6", without_record(embedding=rows))
    assert shots_found(result) == BOTH and result.rows == 26


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["archive/a.mp4"], "say when, as in 'archive/a.mp4@12:30'"),
        (["archive/día 2/b@c.mp4"], "say when"),
        (["archive/a.mp4@noon"], "'noon' in archive/a.mp4@noon is no time"),
        (["archive/a.mp4@-1"], "is no time"),
        (["archive/a.mp4@12:30"], "it ends at 11.5 s"),
        (["archive@1"], "is no video"),
        (["gone.mp4@1"], "gone.mp4 does not exist"),
        (["gone.png"], "gone.png does not exist"),
        (["query.png@1"], "is one picture"),
        (["query.png", "--top", "0"], "--top is 0"),
        (["query.png", "--gap", "nan"], "--gap is nan"),
        (["query.png", "--out", "query.png"], "one of the inputs"),
        (["query.png", "--out", "archive/frames/left_7.png"], "did not draw it"),
        (["query.png", "--out", "sheet.pdf"], "not the name of a picture"),
    ],
)
def test_a_bad_query_is_refused(command, arguments, cause):
    assert cause in command.refusal("search", *arguments, "--in", "all.npz")
    assert not Path("runs").exists()


def test_a_bad_file_is_refused(command):
    stored = dict(np.load("all.npz"))
    record = json.loads(stored["record"].item())
    Path("cut.npz").write_bytes(Path("all.npz").read_bytes()[:-100])
    np.savez("unnamed.npz", stored["embedding"])
    np.savez("none.npz", **{name: stored[name][:0] for name in ARRAYS})
    causes = {
        "gone.npz": "does not exist",
        "query.png": "is no .npz file",
        "cut.npz": "is damaged",
        "unnamed.npz": "no array called embedding",
        "none.npz": "holds no embeddings",
    }
    for number, (change, cause) in enumerate(
        [
            ({"source": stored["source"].astype(object)}, "astype(str)"),
            ({"time": stored["time"][1:]}, "same rows in all four"),
            ({"time": stored["time"] * np.nan}, "is not a number"),
            ({"embedding": stored["embedding"].reshape(-1, 4, 8)}, "one vector a frame"),
            ({"record": json.dumps(record | {"features": "fused"})}, "Give VIDEO@TIME"),
            ({"record": json.dumps(record | {"format_version": 99})}, "Upgrade medosjepa"),
        ]
    ):
        causes[without_record(f"{number}.npz", **change)] = cause
    for name, cause in causes.items():
        assert cause in command.refusal("search", "query.png", "--in", name)


def test_names_that_are_not_utf_8_keep_their_record(run):
    name = "caf\udce9.mp4"
    shutil.copy("archive/a.mp4", name)
    medosjepa.encode(name, model=run, fps=1, out="odd.npz")
    assert medosjepa.encode(name, model=run, fps=1, out="odd.npz").reused == 1
    assert medosjepa.search("query.png", "odd.npz").matches[0].source == name


def without_fingerprints():
    """Leave the record as it was before it listed them."""
    stored = dict(np.load("all.npz"))
    record = json.loads(stored["record"].item())
    for part in record["parts"]:
        part.pop("fingerprints", None)
    np.savez("all.npz", **stored | {"record": json.dumps(record)})


@pytest.mark.parametrize("is_older", [False, True])
def test_the_frames_of_a_video_that_was_replaced_are_left_out(command, run, is_older):
    medosjepa.encode("archive", model=run, fps=1, folder_fps=1, out="all.npz")  # from this folder
    if is_older:
        without_fingerprints()
    save_video(Path("archive/a.mp4"), [shot(12)] * 12 * FPS, FPS)
    result = command.json("search", "query.png", "--in", "all.npz", "--gap", 2, "--top", 2)
    tiles = {m["source"]: tile(result["out"], i) for i, m in enumerate(result["matches"], 1)}
    assert np.abs(tiles["archive/día 2/b@c.mp4"] - shot(3)).mean() < 12
    assert np.abs(tiles["archive/a.mp4"] - shot(12)).mean() > 30
    assert "archive/a.mp4 has changed" in result["warnings"][0]
    # A moment of that video is now what the new recording shows.
    best = command.json("search", "archive/a.mp4@6", "--in", "all.npz", "--top", 1)["matches"][0]
    assert (best["source"], best["time"] // 2) == ("archive/día 2/b@c.mp4", 2)


def test_other_videos_leaves_out_the_querys_video_under_another_name(command):
    shutil.copy("archive/a.mp4", "copy.mp4")
    result = command.json("search", "copy.mp4@6", "--in", "all.npz", "--other-videos")
    assert "archive/a.mp4" not in {match["source"] for match in result["matches"]}
