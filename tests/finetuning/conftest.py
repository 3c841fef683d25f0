import pytest

from medosjepa.reporting import charts


@pytest.fixture(autouse=True)
def _no_ribbon_plots(monkeypatch):
    """They take a fifth of a short run. The runs that a module shares still draw them."""
    monkeypatch.setattr(charts, "ribbons", lambda *_: b"")
