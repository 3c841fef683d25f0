from pathlib import Path

from medosjepa.datasets.readers.pairing import VideoIndex
from medosjepa.video.reader import VideoFile


def test_one_of_many_videos_of_one_name_is_found_without_comparing_all(monkeypatch):
    names = [f"day{number // 10}/case{number}/video" for number in range(200)]
    index = VideoIndex([VideoFile(Path(f"set/{name}.mp4")) for name in names], names)
    compared = []
    likeness = VideoIndex._likeness
    monkeypatch.setattr(VideoIndex, "_likeness", lambda *a: compared.append(a[1]) or likeness(*a))
    found = [index.find(f"D:/old/{name}.mp4", Path("steps.csv")) for name in names]
    assert found == compared == list(range(200))
