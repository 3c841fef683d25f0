import cv2
import numpy as np
import pytest

from medosjepa.measuring.splitting import split_instruments

VIEW = np.ones((126, 224), bool)


def drawn(*shafts):
    """Each shaft is its outer end, its tip, and its radius, which tapers over 20 pixels."""
    mask = np.zeros(VIEW.shape, np.uint8)
    for outer, tip, radius in shafts:
        length = np.linalg.norm(np.subtract(tip, outer))
        for share in np.linspace(0, 1, 200):
            place = np.rint(np.add(tip, share * np.subtract(outer, tip))).astype(int)
            cv2.circle(
                mask, place.tolist(), round(min(2 + share * length * radius / 20, radius)), 1, -1
            )
    return mask.astype(np.float32)


@pytest.mark.parametrize(
    "shafts",
    [
        pytest.param([((230, 20), (120, 70), 9)], id="alone"),
        pytest.param([((-5, 60), (110, 62), 9), ((230, 66), (113, 62), 9)], id="tip to tip"),
        pytest.param([((-5, 110), (150, 40), 8), ((230, 110), (75, 35), 8)], id="crossing"),
        pytest.param([((-5, 80), (170, 70), 9), ((110, -5), (100, 64), 7)], id="tip on a shaft"),
        pytest.param([((230, 60), (90, 35), 7), ((230, 66), (95, 95), 7)], id="one entry"),
        pytest.param([((12, 60), (105, 55), 10), ((230, 70), (108, 55), 10)], id="dark shaft"),
    ],
)
def test_each_instrument_gets_its_own_tip(shafts):
    found = split_instruments(drawn(*shafts), VIEW)
    assert len(found) == len(shafts)
    for outer, tip, _ in shafts:
        own = min(
            found,
            key=lambda each: np.linalg.norm(each.tip - tip) + np.linalg.norm(each.entry - outer),
        )
        assert np.linalg.norm(own.tip - tip) < 12
        assert np.linalg.norm(own.entry - outer) < 30


def test_open_jaws_and_a_hidden_middle_leave_one_instrument():
    jaws = drawn(((230, 60), (130, 60), 9), ((140, 60), (105, 45), 4), ((140, 60), (105, 75), 4))
    (found,) = split_instruments(jaws, VIEW)
    assert found.tip == pytest.approx((108, 60), abs=5)
    hidden = drawn(((230, 60), (90, 60), 8))
    hidden[:, 150:162] = 0
    (found,) = split_instruments(hidden, VIEW)
    assert found.tip == pytest.approx((92, 60), abs=6)


def test_the_rim_is_the_scopes_and_glare_on_it_is_doubted():
    view = cv2.circle(np.zeros(VIEW.shape, np.uint8), (112, 63), 75, 1, -1) > 0
    (found,) = split_instruments(drawn(((0, 63), (100, 63), 8)) * view, view)
    assert found.entry == pytest.approx((39, 63), abs=4)
    glare = cv2.circle(np.zeros(VIEW.shape, np.float32), (30, 100), 28, 1, -1) * view
    assert all(each.confidence < 0.35 for each in split_instruments(glare, view))


@pytest.mark.parametrize("seed", range(3))
def test_any_mask_gives_tips_inside_the_picture(seed):
    rng = np.random.default_rng(seed)
    for cells in (1, 2, 3, 5, 9, 20, 60):
        noise = cv2.resize(rng.random((cells, cells), np.float32), (224, 126))
        for each in split_instruments((noise >= rng.uniform(0, 0.7)).astype(float), VIEW):
            assert ((each.tip >= 0) & (each.tip < (224, 126))).all()
            assert 0 <= each.confidence <= 1
