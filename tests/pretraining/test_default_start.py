"""The bare `pretrain` adapts public weights. The hub here is a local server with a stand-in."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

import medosjepa
from medosjepa.weights.store import read_card

from ..public_models import timm_folder
from ..samples import Notes

SMALL = "facebook/dinov2-small"
CHEAP = {"batch_size": 4, "workers": 0, "data.content_frames_per_pair": 2, "data.shuffled_clips": 0}


@pytest.fixture
def point_hub_at(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def point(port):
        template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    return point


@pytest.fixture
def hub(tmp_path, point_hub_at):
    """It has the small model alone. Its `text` gets each request, in order with a run's notes."""
    notes = Notes()
    notes.public = timm_folder("vit_small_patch14_dinov2", tmp_path / "published")
    notes.is_up = True

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            notes.text += f"REQUEST {self.path}\n"
            file = tmp_path / "published" / self.path.rpartition("/")[2]
            found = self.path.startswith(f"/{SMALL}/") and file.is_file()
            self.send_response((200 if found else 404) if notes.is_up else 503)
            content = file.read_bytes() if found else b""
            self.send_header("X-Repo-Commit", 40 * "a")
            self.send_header("ETag", f'"{len(content)}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_hub_at(server.server_port)
        yield notes
        server.shutdown()


@pytest.fixture
def bare(prepared):
    def call(observer, steps=0, settings=None, **options):
        options |= {"settings": CHEAP | (settings or {}), "device": "cpu", "observer": observer}
        return medosjepa.pretrain(prepared, steps=steps, **options)

    return call


def on_a_card_for(preset, monkeypatch):
    monkeypatch.setattr("medosjepa.workflows.pretrain.default_preset", lambda _: preset)


def test_the_download_is_announced_and_adapted_and_never_repeated(bare, hub, prepared):
    result = bare(hub)
    assert hub.text.index(f"Downloading {SMALL}") < hub.text.index("REQUEST")
    assert result.out.name == f"pretrain-{prepared.name}" and not result.warnings
    assert result.started_from == read_card(result.model).started_from == SMALL
    weight = medosjepa.load(result.out).encoder.vit.blocks[0].mlp.fc1.weight
    assert torch.equal(weight, hub.public.blocks[0].mlp.fc1.weight)

    hub.text = ""
    assert bare(hub, out="another").started_from == SMALL
    assert "REQUEST" not in hub.text and "Downloading" not in hub.text


@pytest.mark.parametrize(
    "options", [{"init": "random"}, {"preset": "tiny"}, {"settings": {"model.depth": 1}}]
)
def test_random_or_a_named_preset_or_shape_needs_no_hub(bare, hub, prepared, options):
    result = bare(hub, **options)
    assert "REQUEST" not in hub.text and not result.warnings
    assert read_card(result.model).started_from is None
    assert result.out.name == f"pretrain-{prepared.name}"


def test_a_silent_hub_is_given_up_with_the_cost_said_twice(bare, point_hub_at, monkeypatch):
    monkeypatch.setattr("medosjepa.weights.hub._ANSWER_SECONDS", 0.2)
    notes = Notes()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_hub_at(silent.getsockname()[1])
        result = bare(notes)
    assert result.finished and read_card(result.model).started_from is None
    first, last = result.warnings
    assert all("weaker" in each and "--init dinov2-small" in each for each in (first, last))
    assert notes.text.index(first) < notes.text.index("video(s)")
    assert notes.text.endswith(f"{last}\n")


def test_a_run_keeps_its_start_and_preset_when_the_hub_or_the_card_changes(bare, hub, monkeypatch):
    hub.is_up = False
    assert bare(hub, out="offline").started_from is None
    hub.is_up = True
    assert bare(hub, out="online").started_from == SMALL
    on_a_card_for("base", monkeypatch)
    assert bare(hub, steps=1, out="offline").started_from is None
    assert bare(hub, steps=1, out="online").started_from == SMALL
    assert read_card("offline").steps == read_card("online").steps == 1


def test_a_large_card_asks_for_base_and_makes_do_with_a_cached_small(hub):
    from medosjepa.weights.default_start import fetch_default_start

    assert fetch_default_start("base", hub) is None
    assert "REQUEST /facebook/dinov2-base/" in hub.text
    assert fetch_default_start("small", hub) == fetch_default_start("base", hub) == SMALL


def test_a_mistyped_path_does_not_wait_for_the_download(hub):
    with pytest.raises(medosjepa.UserError, match="does not exist"):
        medosjepa.pretrain("missing", device="cpu", observer=hub)
    assert "REQUEST" not in hub.text


def test_verify_tries_the_shape_of_the_real_model(real_data):
    """`real_data` marks a machine on which downloads are welcome."""
    from medosjepa.weights.backbones import open_backbone
    from medosjepa.weights.default_start import default_start_shape, fetch_default_start

    if not fetch_default_start("small", Notes()):
        pytest.skip("the hub cannot be reached")
    assert open_backbone(SMALL, Notes()).network.config == default_start_shape("small")
