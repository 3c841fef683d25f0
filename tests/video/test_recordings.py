"""What recorders and disks do to files: interlacing, joins, damage and wrong headers."""

import errno
import re
import struct
from fractions import Fraction

import cv2
import numpy as np
import pytest

import medosjepa
from medosjepa.video.decoding.sparse import decode_sparse
from medosjepa.video.frames import subsample
from medosjepa.video.reader import VideoDecoder, VideoFile

from ..samples import number_of, numbered_frame, save_numbered_video
from .test_video import B_FRAMES, OPEN_GOP, all_frames

av = pytest.importorskip("av")
pytestmark = pytest.mark.filterwarnings("ignore:.*(is damaged|cut off)")

MPEG = {"g": "20", "b": "2M", "sc_threshold": "1000000000"}
KINDS = {
    "a.mp4": ("libx264", B_FRAMES),
    "a.mkv": ("libx264", B_FRAMES),
    "a.ts": ("libx264", B_FRAMES),
    "a.avi": ("mpeg4", MPEG),
    "b.avi": ("libx264", B_FRAMES),
    "a.mpg": ("mpeg2video", MPEG | {"bf": "2"}),
}


def record(path, images, codec, options, aspect=None):
    muxer = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", options=muxer) as container:
        stream = container.add_stream(codec, rate=25, options={"crf": "15"} | options)
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for number, pixels in enumerate(images):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = number
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def noisy_frames(count):
    """Numbered frames with a corner that changes, so that each has many bytes to lose."""
    frames = [numbered_frame(number) for number in range(count)]
    for number, frame in enumerate(frames):
        frame[32:, :32] = np.random.default_rng(number).integers(256, size=(32, 32, 1))
    return frames


def packet_offsets(path):
    with av.open(str(path)) as container:
        return [packet.pos for packet in container.demux(video=0) if packet.size]


def read_every_way(path):
    """The numbers of the intact frames, and the warnings. All ways must agree, and be right."""
    warnings = []
    decoded = all_frames(path, warnings.append)
    assert decoded == [(n, pytest.approx(n / 25), n) for n, _, _ in decoded]
    numbers = [number for number, _, _ in decoded]
    with medosjepa.open_video(path) as video:
        assert len(video) == numbers[-1] + 1
        assert [number_of(video[n]) for n in numbers[::-7]] == numbers[::-7]
        for lost in sorted(set(range(len(video))) - set(numbers))[1::5]:
            with pytest.raises(medosjepa.UserError, match=f"frame {lost} is damaged"):
                video[lost]
    copy = medosjepa.prepare(path).videos[0].copy
    assert copy.table()["number"].tolist() == numbers
    assert list(map(number_of, copy.read(0, range(len(numbers))))) == numbers
    assert np.diff(copy.table()["shot"])[np.diff(numbers) > 1].all()
    sampled_warnings = []
    sampled = list(VideoFile(path).sampled(2, sampled_warnings.append))
    assert sampled_warnings == warnings and len({frame.number for frame in sampled}) == len(sampled)
    assert all(number_of(frame.pixels(None)) == frame.number for frame in sampled)
    assert sampled[-1].number > numbers[-1] - 13
    return numbers, " ".join(warnings)


@pytest.mark.parametrize("name", KINDS)
def test_damaged_frames_are_left_out_and_the_rest_keep_their_numbers(tmp_path, name):
    path = record(tmp_path / name, noisy_frames(100), *KINDS[name])
    content = bytearray(path.read_bytes())
    middle = path.stat().st_size // 2
    content[middle : middle + 3000] = bytes(3000)
    path.write_bytes(content)
    numbers, warning = read_every_way(path)
    assert numbers[:30] == list(range(30)) and numbers[-15:] == list(range(85, 100))
    assert f"is damaged: {100 - len(numbers)} frame(s)" in warning


def test_damage_at_the_start_does_not_shift_the_numbers(tmp_path):
    path = record(tmp_path / "a.mp4", noisy_frames(60), *KINDS["a.mp4"])
    content = bytearray(path.read_bytes())
    first = packet_offsets(path)[0]
    content[first : first + 50] = bytes([255] * 50)
    path.write_bytes(content)
    numbers, warning = read_every_way(path)
    assert numbers[0] >= 20 and numbers[-1] == 59 and f"{numbers[0]} frame(s)" in warning


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "b.avi"])
@pytest.mark.parametrize("into_packet", [0, 100])
@pytest.mark.parametrize("count", [40, 100])  # under a second is lost, or three
def test_a_cut_before_the_last_b_frames_gives_no_frame_a_wrong_number(
    tmp_path, name, into_packet, count
):
    path = record(tmp_path / name, noisy_frames(count), *KINDS[name])
    path.write_bytes(path.read_bytes()[: packet_offsets(path)[26] + into_packet])
    numbers, warning = read_every_way(path)
    assert numbers == list(range(len(numbers))) and 20 <= len(numbers) <= 26
    assert "cut off" in warning


@pytest.mark.parametrize(
    ("name", "size_field"),
    [("a.mkv", rb"(?<=\x18\x53\x80\x67\x01).{7}"), ("a.avi", rb"(?<=^RIFF).{4}")],
)
def test_a_whole_file_that_states_no_size_is_not_taken_for_cut(tmp_path, name, size_field):
    path = record(tmp_path / name, noisy_frames(30), *KINDS[name])
    streamed, changed = re.subn(
        size_field, lambda size: b"\xff" * len(size[0]), path.read_bytes(), count=1, flags=re.S
    )
    path.write_bytes(streamed)
    assert changed and read_every_way(path) == (list(range(30)), "")


def test_a_header_that_overstates_the_length(tmp_path):
    path = record(tmp_path / "a.mkv", noisy_frames(30), *KINDS["a.mkv"])
    true, false = (b"\x44\x89\x88" + struct.pack(">d", ms) for ms in (1200, 3_600_000))
    path.write_bytes(path.read_bytes().replace(true, false))
    numbers, warning = read_every_way(path)
    assert numbers == list(range(30)) and "1.2 s of 3600.0 s" in warning


def test_size_and_pixel_shape_may_change_where_recordings_were_joined(tmp_path):
    frames = noisy_frames(60)
    narrow = [cv2.resize(frame, (96, 96)) for frame in frames[30:]]
    one = record(tmp_path / "1.ts", frames[:30], *KINDS["a.ts"])
    two = record(tmp_path / "2.ts", narrow, *KINDS["a.ts"], aspect=Fraction(2))
    path = tmp_path / "joined.ts"
    path.write_bytes(one.read_bytes() + two.read_bytes())
    assert all_frames(path) == [(n, pytest.approx(n / 25), n) for n in range(60)]
    with medosjepa.open_video(path) as video:
        assert [video[n].shape for n in (30, 29)] == [(96, 192, 3), (64, 128, 3)]
        assert [number_of(video[n]) for n in (59, 3, 31)] == [59, 3, 31]
    copy = medosjepa.prepare(path).videos[0].copy
    for number, _, _, part, offset in copy.table()[[0, 29, 30, 59]].tolist():
        assert number_of(copy.read(part, [offset])[0]) == number
    assert copy.summary.crop == [0, 0, 192, 96]


def test_training_sees_one_field_of_an_interlaced_frame(tmp_path):
    woven = [numbered_frame(2 * number) for number in range(10)]
    for number, frame in enumerate(woven):
        frame[1::2] = numbered_frame(255 - 2 * number)[1::2]
    path = record(tmp_path / "fields.ts", woven, "libx264", {"x264-params": "tff=1"})
    whole = medosjepa.open_video(path)[4]
    assert [number_of(whole[field::2]) for field in (0, 1)] == [8, 247]
    copied = medosjepa.prepare(path).videos[0].copy.read(0, [4])[0]
    assert np.abs(copied.astype(int) - numbered_frame(8))[:28].mean() < 6


@pytest.mark.parametrize(("matrix", "colour_range"), [("bt709", "tv"), ("smpte170m", "pc")])
def test_colours_follow_the_files_matrix_and_range(tmp_path, matrix, colour_range):
    red, blue = (0.2126, 0.0722) if matrix == "bt709" else (0.299, 0.114)
    luma = red * 200 + (1 - red) * 40
    yuv = np.array([luma, (40 - luma) / (2 - 2 * blue), (200 - luma) / (2 - 2 * red)])
    scale, zero = ([219, 224, 224], 16) if colour_range == "tv" else ([255] * 3, 0)
    yuv = yuv * scale / 255 + np.array([zero, 128, 128])
    planes = np.rint(yuv).astype(np.uint8).repeat([4096, 1024, 1024]).reshape(96, 64)
    with av.open(str(path := tmp_path / "red.mp4"), "w") as container:
        options = {"colorspace": matrix, "color_range": colour_range}
        stream = container.add_stream("libx264", rate=25, options=options, width=64, height=64)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        container.mux(stream.encode(None))
    frame = next(VideoFile(path).frames(pytest.fail))
    for size in (None, (32, 32)):
        assert frame.pixels(size)[9, 9].tolist() == pytest.approx([200, 40, 40], abs=4)


@pytest.mark.parametrize("options", [B_FRAMES, OPEN_GOP, {"g": "20", "bf": "0"}])
@pytest.mark.parametrize("fps", [0.7, 3])
def test_sparse_decoding_gives_what_decoding_everything_gives(tmp_path, options, fps):
    stamps = [*range(60), *range(60, 150, 3)]
    path = save_numbered_video(tmp_path / "a.mp4", len(stamps), options=options, stamps=stamps)
    plain = list(subsample(VideoFile(path).frames(pytest.fail), fps))
    with VideoDecoder(path, threads=2) as decoder:
        sparse = list(map(decoder.frame_of, decode_sparse(decoder.track, fps)))
    assert [(f.number, f.time) for f in sparse] == [(f.number, f.time) for f in plain]
    assert np.array_equal(*([f.pixels(None) for f in frames] for frames in (sparse, plain)))


def test_a_failing_disk_does_not_pass_for_the_end_of_the_video(tmp_path, monkeypatch):
    path = record(tmp_path / "a.ts", noisy_frames(40), *KINDS["a.ts"])
    really_open = av.open

    class Failing:
        def __init__(self, *arguments, **options):
            self._container = really_open(*arguments, **options)

        def __getattr__(self, name):
            return getattr(self._container, name)

        def demux(self, *streams):
            yield from list(self._container.demux(*streams))[:30]
            av.error.err_check(-errno.EIO)

    monkeypatch.setattr(av, "open", Failing)
    with pytest.raises(medosjepa.UserError, match=r"a\.ts.*Check the disk"):
        list(VideoFile(path).frames(pytest.fail))


def test_the_flow_of_a_damaged_video_is_drawn(tmp_path, run):
    path = record(tmp_path / "a.mp4", noisy_frames(24), "libx264", {"g": "8", "bf": "0"})
    content = bytearray(path.read_bytes())
    position = packet_offsets(path)[9]
    content[position : position + 50] = bytes([255] * 50)
    path.write_bytes(content)
    assert "is damaged" in " ".join(medosjepa.flow(path, model=run, quality="fast").warnings)


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "b.avi"])
@pytest.mark.parametrize("packet", [35, 46])  # before the last keyframe, and after it
def test_damage_near_the_end_is_read_alike_with_any_number_of_threads(tmp_path, name, packet):
    path = record(tmp_path / name, noisy_frames(50), *KINDS[name])
    content = bytearray(path.read_bytes())
    position = packet_offsets(path)[packet]
    content[position : position + 50] = bytes([255] * 50)
    path.write_bytes(content)
    readings = []
    for threads in (1, 3, 15):
        faults = []
        frames = VideoFile(path).frames(faults.append, threads)
        readings.append(([(each.number, number_of(each.pixels(None))) for each in frames], faults))
    assert readings[0][1] and readings[0] == readings[1] == readings[2]
