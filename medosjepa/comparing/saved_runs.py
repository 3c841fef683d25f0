"""Reading the scores that a fine-tuning run has saved."""

import json
from pathlib import Path
from typing import Any

from medosjepa.comparing.run_scores import RunScores
from medosjepa.core.constants import RUN_MARKER, SCORES_FILE
from medosjepa.core.errors import UserError
from medosjepa.core.settings.finetuning import FinetuneConfig
from medosjepa.core.settings.loading import build_config, flatten
from medosjepa.core.storage.files import check_format_version
from medosjepa.formats.results import migrate_results
from medosjepa.formats.runs import upgraded_record
from medosjepa.training.run_record import FORMAT_VERSION, MODEL_INPUT, RunRecord

MAX_SCORES_BYTES = 200_000_000
_TEST_INPUTS = ("test:", "fold:")  # the prefixes of test videos' hashes, among a run's inputs


def read_run_scores(folder: Path) -> RunScores:
    """The scores and settings in a folder that `finetune` wrote. It needs no weights file."""
    if not folder.exists():
        raise UserError(f"{folder} does not exist. Check the path.")
    if not (folder / RUN_MARKER).is_file():
        raise UserError(f"{folder} is not a run folder. Give the folders that finetune wrote.")
    try:
        marker = _read_json(folder / RUN_MARKER)
        check_format_version(folder, marker["format_version"], FORMAT_VERSION)
        record = RunRecord.model_validate(upgraded_record(marker))
        if record.command == "pretrain":
            raise UserError(f"{folder} holds a pretrain run. Run finetune on it, and give that.")
        if not (folder / SCORES_FILE).is_file():
            raise UserError(
                f"{folder} has no {SCORES_FILE}. Let its finetune command finish or, if it is one "
                "fold, give the whole run's folder."
            )
        config = build_config(FinetuneConfig, record.settings)
        saved = migrate_results(_read_json(folder / SCORES_FILE), config.seed, folder)
        if not any(fold["test"] for fold in saved["folds"]):
            raise UserError(f"{folder} was trained with --split all, so it has no test scores.")
        (model_input,) = (entry for entry in record.inputs if entry.startswith(MODEL_INPUT))
        tested = {entry.split(":")[1] for entry in record.inputs if entry.startswith(_TEST_INPUTS)}
        # Equal settings may have built another model in another release, so the format counts too.
        settings = flatten(config.model_dump(mode="json")) | {"format": marker["format_version"]}
        return RunScores.model_validate(
            saved
            | {
                "path": folder,
                "weights_hash": model_input.removeprefix(MODEL_INPUT),
                "test_hashes": tested,
                "settings": settings,
            }
        )
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(
            f"The {SCORES_FILE} or {RUN_MARKER} in {folder} is damaged. Repeat the run's finetune "
            "command, which scores a finished run again."
        ) from error


def _read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_SCORES_BYTES:
        raise UserError(f"{path} is over {MAX_SCORES_BYTES // 10**6} MB, too large to be a run's.")
    return json.loads(path.read_bytes())
