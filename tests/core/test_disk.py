import shutil

import pytest

from medosjepa import UserError
from medosjepa.core.storage.disk import check_free_space, readable_size


def test_a_job_is_refused_with_both_sizes_only_if_it_does_not_fit(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=2_000_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: path.exists() and usage)
    folder = tmp_path / "not/made/yet"
    check_free_space(folder, 2_000_000_000, "The feature cache")
    with pytest.raises(
        UserError, match=r"The feature cache would take about 30\.2 GB.*2\.0 GB free"
    ):
        check_free_space(folder, 30_200_000_000, "The feature cache")
    assert not folder.parent.exists()


def test_sizes_are_given_in_the_largest_unit_that_fits():
    sizes = [readable_size(count) for count in (999_000, 1_000_000, 2.5e12)]
    assert sizes == ["999 kB", "1.0 MB", "2.5 TB"]
