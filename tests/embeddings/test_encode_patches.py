"""`encode --features patches`: its array, and what it says of its size beforehand."""

from types import SimpleNamespace

import numpy as np

from medosjepa.workflows.encode import encode


def test_patches_keep_their_grid_and_average_to_patch_mean(run, videos, device):
    options = {"model": run, "fps": 15, "device": str(device)}
    patches = encode(videos / "case0.mp4", features="patches", out="patches.npz", **options)
    means = encode(videos / "case0.mp4", features="patch-mean", **options)
    stored = np.load("patches.npz")["embedding"]
    assert stored.shape == (means.rows, *patches.grid, means.width)
    assert means.grid is None
    np.testing.assert_array_equal(stored, patches.embedding)
    np.testing.assert_allclose(stored.mean((1, 2)), means.embedding, atol=1e-5)


def test_a_large_size_is_stated_and_one_too_large_is_refused(
    command, run, videos, monkeypatch, tmp_path
):
    arguments = ["encode", videos / "case0.mp4", "-m", run, "--features", "patches", "--fps", 5]
    assert "will take" not in command(*arguments).stderr
    monkeypatch.setattr("medosjepa.embeddings.encode_job._LARGE_BYTES", 1)
    result = command(*arguments)
    assert f"About {result.stdout.split()[0]} frames" in result.stderr
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "1 kB free" in " ".join(command.refusal(*arguments, "--out", "big/a.npz").split())
    assert not (tmp_path / "big").exists()
