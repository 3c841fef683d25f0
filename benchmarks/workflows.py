"""MedOS on real operations' signals, without video. usage: workflows.py PART... [--out FOLDER]

phases  Cholec80's phases from the instruments in view: trained on 4, 8, 16 and all of operations
        1 to 40, and tested on 41 to 60, beside a GRU, a TCN and the step chain without System 2.
folds   The same on all 56 operations, in five folds, which depends less on one draw of them.
risk    MultiBypass140's adverse events from the step: Bern's first 35, tested on its other 15.
scale   The time and memory of a fine-tune on 56 operations, and on copies of them up to 504.

The test operations of both sets were scored while the design was chosen, so they flatter it.
"""

import argparse
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from measuring import data_folder, report, run_command

INSTRUMENTS = "Grasper,Bipolar,Hook,Scissors,Clipper,Irrigator,SpecimenBag"
SCORES = re.compile("step_accuracy$|anticipation_.*(5|coverage)|remaining_|step_change|risk_")


def finetune(out: Path, tables: Iterable[Path], *flags: object) -> None:
    folder = out.with_name(f"{out.name}-tables")
    folder.mkdir(parents=True, exist_ok=True)
    for table in tables:
        shutil.copy(table, folder)
    run = run_command("finetune", folder, "--out", out, *flags)
    for name, scores in {"MedOS": run["metrics"], **run["baselines"]}.items():
        if shown := {key: round(value, 3) for key, value in scores.items() if SCORES.match(key)}:
            report(f"{out.name}, {name}", shown)
    report(out.name, {key: run[key] for key in ("wall_minutes", "peak_gb")})


def tested_after(last: int, tables: list[Path]) -> list[str]:
    return ["--test", ",".join(table.stem for table in tables if int(table.stem[-2:]) > last)]


def phases(out: Path) -> None:
    tables = sorted(data_folder().glob("workflows/cholec80/*.csv"))
    flags = ["--signals", INSTRUMENTS, *tested_after(40, tables)]
    for count in ("all", 4, 8, 16):
        share = [] if count == "all" else ["--train-videos", count]
        finetune(out / f"phases-{count}", tables, *flags, *share, "--baselines", "gru,tcn")
        finetune(out / f"chain-{count}", tables, *flags, *share, "--set", "heads.memory=false")


def folds(out: Path) -> None:
    tables = sorted(data_folder().glob("workflows/cholec80/*.csv"))
    finetune(
        out / "folds",
        tables,
        "--signals",
        INSTRUMENTS,
        "--split",
        "crossval",
        "--baselines",
        "gru,tcn",
    )


def risk(out: Path) -> None:
    tables = sorted(data_folder().glob("workflows/bypass/BBP*.csv"))
    flags = ["--signals", "step", "--baselines", "gru,tcn", *tested_after(35, tables)]
    finetune(out / "risk", tables, *flags)


def scale(out: Path) -> None:
    originals = sorted(data_folder().glob("workflows/cholec80/*.csv"))
    (copies := out / "copies").mkdir(parents=True, exist_ok=True)
    for times in (1, 3, 9):
        tables = [copies / f"op{number}.csv" for number in range(times * len(originals))]
        for number, table in enumerate(tables):  # each copy lacks other rows, and so differs
            header, *rows = originals[number % len(originals)].read_text().splitlines(True)
            table.write_text("".join([header, *rows[: len(rows) - number // len(originals)]]))
        finetune(out / f"scale-{len(tables)}", tables, "--signals", INSTRUMENTS, "--split", "all")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (phases, folds, risk, scale)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark-workflows"))
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options.out)
