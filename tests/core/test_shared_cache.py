import os
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import medosjepa
from medosjepa.core.storage.files import ensure_folder, write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs Unix's groups")
GROUP = 60_000


@pytest.fixture
def cache(monkeypatch):
    """A cache that its group may write to, for users whose umask lets nobody else in."""
    umask = os.umask(0o077)
    with tempfile.TemporaryDirectory() as folder:  # other users cannot reach tmp_path
        monkeypatch.setenv("MEDOSJEPA_CACHE", folder)
        Path(folder).chmod(0o770)
        yield Path(folder)
    os.umask(umask)


@contextmanager
def as_user(user):
    """Act as a user who has a group of their own, and is in GROUP too."""
    groups, own_group = os.getgroups(), os.getegid()
    os.setgroups([GROUP])
    os.setegid(user)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_group)
        os.setgroups(groups)


def closed_to_the_group(folder):
    both = stat.S_IRGRP | stat.S_IWGRP
    return [path for path in folder.rglob("*") if path.stat().st_mode & both != both]


def fill(folder):
    (folder / "rows").write_text("rows")


def test_copies_features_and_locks_are_the_groups_but_results_are_not(cache, episodes, run):
    medosjepa.prepare(episodes / "op0.mp4")
    medosjepa.prepare(episodes / "op0.mp4", out=cache / "own")
    medosjepa.probe(episodes, model=run, test="op0", max_frames=4, out="scores")
    assert {".lock", ".mp4", ".npy", ".json"} <= {path.suffix for path in cache.rglob("*")}
    assert list(cache.rglob(".seen/*")) and (cache / "own-review/.lock").exists()
    assert closed_to_the_group(cache) == []
    assert not any(path.stat().st_mode & stat.S_IRWXO for path in cache.rglob("*"))
    assert Path("scores/scores.json") in closed_to_the_group(Path("scores"))


def test_a_cache_that_its_group_cannot_write_to_stays_private(cache):
    cache.chmod(0o750)
    ensure_folder(cache / "features/a", fill, print)
    assert not any(path.stat().st_mode & stat.S_IRWXG for path in cache.rglob("*"))


def test_a_second_user_reads_adds_and_takes_over_after_a_kill(cache, monkeypatch):
    if os.geteuid():
        pytest.skip("only root can act as two users")
    os.chown(cache, -1, GROUP)

    def dying(folder):
        fill(folder)
        patch.setattr("shutil.rmtree", lambda *_, **__: None)
        raise KeyboardInterrupt

    with as_user(60_001):
        ensure_folder(cache / "features/a", fill, print)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            ensure_folder(cache / "features/b", dying, print)
    assert (cache / "features/.partial-b/rows").is_file()
    with as_user(60_002):
        assert (cache / "features/a/rows").read_text() == "rows"
        write_atomically(cache / "features/a/more.npy", b"")
        assert ensure_folder(cache / "features/b", fill, print)
    assert (cache / "features/b").stat().st_uid == 60_002
