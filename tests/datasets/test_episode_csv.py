import numpy as np
import pytest

from medosjepa import UserError
from medosjepa.core.keys import class_key
from medosjepa.datasets.readers.episodes import read_episodes

from ..label_samples import read_episode

CLEAN = "time,step,risk,vital_heart_rate\n0,expose,0,71.5\n61.5,,1,\n90,clip,0.25,80\n"
TIMES = np.array([0, 61.4, 61.5, 89, 90, 500.0])


def read(tmp_path, content, warn=pytest.fail):
    path = tmp_path / "case.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_episode(path, warn)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.upper().replace(",", " , "),
        'Case 12, "time and step",,\n\n' + CLEAN.replace("\n", "\n,,,\n\n"),
        "Time (s),Step,Risk,Vital Heart-Rate [bpm],\n"
        '90,clip,"0,25",80,\n0,expose,no,"71,5"\n"61,5",N/A,Yes',
        CLEAN.replace("\n0,", "\n00:00,").replace("61.5", "1:01.5").replace("90", "0:01:30"),
        "frame,step,risk,vital_heart_rate\n0,expose,0,71.5\n615,,1,\n900.0,clip,0.25,80\n",
    ],
    ids=range(10),
)
def test_every_way_of_saving_gives_the_same_episode(tmp_path, content):
    episode = read(tmp_path, content)
    steps = [name and class_key(name) for name in episode.step.at(TIMES, None)]
    assert steps == ["expose", "expose", None, None, "clip", "clip"]
    assert episode.risk.at(TIMES, np.nan).tolist() == [0, 0, 1, 1, 0.25, 0.25]
    pulse = episode.signals.vitals["heart_rate"].at(np.array([0, 59, 62, 90.0]), np.nan)
    np.testing.assert_array_equal(pulse, [71.5, 71.5, np.nan, 80])


def test_a_typographic_minus_keeps_a_context_column_numeric(tmp_path):
    episode = read(tmp_path, "time,step,context_tilt\n0,expose,\N{MINUS SIGN}5\n9,clip,10\n")
    assert episode.signals.context["tilt"].values.tolist() == [-5, 10]


def test_a_log_that_stops_early_labels_nothing_after_it(tmp_path):
    episode = read(tmp_path, "time,step\n" + "".join(f"{second},clip\n" for second in range(6)))
    assert episode.step.at(np.array([5.5, 6.0]), None).tolist() == ["clip", None]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("step,risk\nclip,1", "no header row with time or frame"),
        ("time,step", "no rows"),
        ("time,step\n0,a\nnoon,b", "row 3: time is 'noon'"),
        ("time,step\n0,a\n,b", "row 3: give a time"),
        ("time,step\n5,a\n\n5,b", "row 4: row 2 has the same time"),
        ("time,risk\n0,7", "row 2: risk is 7"),
        ("time,risk\n0,0,5", "row 2: it has more cells"),
        ('time,step\n"1,250",a', "row 2: .* decimal or thousands"),
        ("time;step\n1.250;a", "row 2: .* decimal or thousands"),
        ("frame,step\n1.250,a", "row 2: .* whole number"),
        ("time (ticks),step\n0,a", "time in ticks"),
        ("time,x,y\n0,1,2", "lacks z"),
        ("time,step,Step\n0,a,b", "two columns are called step"),
        ('time,step\n0,"a\n1,b\n2,c', "quote"),
        ("time,step\n0,découpe".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, content, cause):
    with pytest.raises(UserError, match=rf"case\.csv.*{cause}"):
        read(tmp_path, content)


def test_a_column_that_is_not_read_is_named(tmp_path):
    warnings = []
    read(tmp_path, "time,step,pulse\n0,a,70", warnings.append)
    assert "pulse" in warnings[0] and "--signals" in warnings[0]


def test_a_label_beyond_the_videos_end_is_named(tmp_path):
    with pytest.raises(UserError, match=r"case\.csv, row 4: this label is at 90\.0 s"):
        read(tmp_path, CLEAN).check_length(80)


def test_robot_state_reads_no_later_row(tmp_path):
    rows = "time,x,y,z,gripper\n0,0,0,0,0\n0.5,2,0,0,1\n1,{},0,0,0\n"
    one, other = (read(tmp_path, rows.format(x)).signals.robot for x in (4, 99))
    times = np.array([0.1, 0.9])
    np.testing.assert_array_equal(one.state(times), other.state(times))
    assert one.state(times)[:, 0, 0].tolist() == [0, 2]
    assert np.isnan(one.state(np.array([5.0]))).all()


def test_one_class_in_several_spellings():
    assert {class_key(name) for name in ("1", "1.0", "1,00", "\uff11")} == {"1"}
    assert class_key("Pra\u0308paration") == class_key("pr\xe4paration")
    assert len({class_key(name) for name in ("1.1", "1.10", "10")}) == 3


def test_episodes_that_disagree_are_named(tmp_path):
    tables = {
        "a": "vital_temp (°C),context_age\n0,37,50",
        "b": "vital_temp (C),context_age\n0,38,>89",
    }
    for name, table in tables.items():
        (tmp_path / f"{name}.mp4").touch()
        (tmp_path / f"{name}.csv").write_text(f"time,{table}", encoding="utf-8")
    (tmp_path / "lost.csv").write_text(CLEAN)
    warnings = []
    read_episodes(tmp_path, warnings.append)
    assert "lost.csv" in warnings[0] and f"context_age has text in {tmp_path}/b.csv" in warnings[1]
    (tmp_path / "b.csv").write_text("time,vital_temp (F)\n0,98.6")
    with pytest.raises(UserError, match=r"b\.csv gives vital_temp in f, and .*a\.csv in °c"):
        read_episodes(tmp_path, warnings.append)
