"""MedOS-JEPA: pretrain MC-JEPA on unlabelled surgical video, then fine-tune MedOS on labels.

The names in `__all__` are the public API; docs/api.md describes them. All else may change.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# OpenMP's threads spin for milliseconds while they wait for each other. On cores that another job
# uses too, that keeps the awaited thread from running, so we shorten the spin. OpenMP reads these
# variables when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # GNU OpenMP, in loop iterations
    os.environ.setdefault("KMP_BLOCKTIME", "1")  # Intel and LLVM OpenMP, in milliseconds

# Nothing may leave the machine unasked. ONNX Runtime and Hugging Face's clients report on their use
# unless these are set before they are imported, which torch and timm can do for us.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# The module that defines each public name. It is imported on first use, so that `medosjepa --help`
# does not wait for torch.
_PUBLIC_MODULES = {
    "MCJEPA": "mcjepa.model",
    "MedOS": "medos.model",
    "ModelConfig": "core.settings.config",
    "Observer": "core.observer",
    "TrainingError": "core.errors",
    "UserError": "core.errors",
    "demo": "workflows.demo",
    "encode": "workflows.encode",
    "export": "workflows.export",
    "finetune": "workflows.finetune",
    "flow": "workflows.flow",
    "instruments": "workflows.instruments",
    "labels": "workflows.labels",
    "load": "weights.backbones",
    "load_segmenter": "weights.store",
    "open_video": "video.decoding.random_access",
    "predict": "workflows.predict",
    "prepare": "workflows.prepare",
    "pretrain": "workflows.pretrain",
    "probe": "workflows.probe",
    "search": "workflows.search",
    "segment": "workflows.segment",
    "table": "workflows.table",
    "track": "workflows.track",
    "verify": "workflows.verify",
}
__all__ = list(_PUBLIC_MODULES)

if TYPE_CHECKING:
    from medosjepa.core.errors import TrainingError as TrainingError
    from medosjepa.core.errors import UserError as UserError
    from medosjepa.core.observer import Observer as Observer
    from medosjepa.core.settings.config import ModelConfig as ModelConfig
    from medosjepa.mcjepa.model import MCJEPA as MCJEPA
    from medosjepa.medos.model import MedOS as MedOS
    from medosjepa.video.decoding.random_access import open_video as open_video
    from medosjepa.weights.backbones import load as load
    from medosjepa.weights.store import load_segmenter as load_segmenter
    from medosjepa.workflows.demo import demo as demo
    from medosjepa.workflows.encode import encode as encode
    from medosjepa.workflows.export import export as export
    from medosjepa.workflows.finetune import finetune as finetune
    from medosjepa.workflows.flow import flow as flow
    from medosjepa.workflows.instruments import instruments as instruments
    from medosjepa.workflows.labels import labels as labels
    from medosjepa.workflows.predict import predict as predict
    from medosjepa.workflows.prepare import prepare as prepare
    from medosjepa.workflows.pretrain import pretrain as pretrain
    from medosjepa.workflows.probe import probe as probe
    from medosjepa.workflows.search import search as search
    from medosjepa.workflows.segment import segment as segment
    from medosjepa.workflows.table import table as table
    from medosjepa.workflows.track import track as track
    from medosjepa.workflows.verify import verify as verify


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module 'medosjepa' has no attribute '{name}'")
    return getattr(importlib.import_module(f"medosjepa.{_PUBLIC_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
