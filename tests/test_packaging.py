import ast
import os
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import medosjepa

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = {"medosjepa": "", "cli": "cli", "presets": "presets", "tests": "tests"}
# Each floor's folders. All may import from floors 1 and 2 below them, and from the folders named.
FLOOR_3 = "mcjepa datasets archive synthetic training reporting"
FLOOR_4 = "medos features motion evaluation preparing segmenter"
FLOOR_5 = "formats prediction embeddings probing pretraining tracking segmenting"
FLOOR_6 = "finetuning weights comparing checks measuring"
FLOORS = [
    {"core": ""},
    {"compute": "", "video": ""},
    dict.fromkeys(FLOOR_3.split(), ""),
    {
        "medos": "mcjepa",
        "features": "mcjepa datasets",
        "motion": "mcjepa",
        "evaluation": "datasets",
        "segmenter": "mcjepa synthetic training",
        "preparing": "archive datasets reporting",
    },
    {
        "formats": "mcjepa medos",
        "prediction": f"{FLOOR_3} medos features",
        "embeddings": f"{FLOOR_3} medos features",
        "probing": f"{FLOOR_3} {FLOOR_4}",
        "pretraining": f"{FLOOR_3} {FLOOR_4}",
        "tracking": "mcjepa datasets archive motion segmenter",
        "segmenting": f"{FLOOR_3} evaluation segmenter",
    },
    {
        "finetuning": f"{FLOOR_3} {FLOOR_4} prediction",
        "weights": "mcjepa medos segmenter synthetic training formats",
        "comparing": f"{FLOOR_3} {FLOOR_4} formats",
        "measuring": f"{FLOOR_3} evaluation segmenter prediction tracking",
        "checks": f"{FLOOR_3} {FLOOR_4} pretraining",
    },
    {"workflows": f"{FLOOR_3} {FLOOR_4} {FLOOR_5} {FLOOR_6}"},
    {"cli": f"{FLOOR_3} {FLOOR_4} {FLOOR_5} {FLOOR_6} workflows"},
]
FLOOR_OF = {folder: number for number, floor in enumerate(FLOORS, 1) for folder in floor}
WITHOUT_TORCH = ("core", "archive", "video")

pytestmark = pytest.mark.skipif(
    not (ROOT / "pyproject.toml").exists(), reason="needs the source tree"
)


def test_the_wheel_holds_every_file_and_runs(tmp_path):
    pytest.importorskip("setuptools", minversion="77")
    source = tmp_path / "source"
    site = tmp_path / "site"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {
        Path(place, path.relative_to(source / name))
        for name, place in FOLDERS.items()
        for path in (source / name).rglob("*.*")
    }
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "-t", site, source], check=True
    )
    package = site / "medosjepa"
    assert {path.relative_to(package) for path in package.rglob("*.*")} == expected
    assert not (site / "cli").exists()
    command = [sys.executable, site / "bin/medosjepa", "verify", "--quick", "--device", "cpu"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(site)}, check=True)


def source_files():
    """Each module of the product below a folder: the name of its top folder, and its path."""
    for path in (ROOT / "medosjepa").glob("*/**/*.py"):
        yield path.relative_to(ROOT).parts[1], path
    for path in (ROOT / "cli").rglob("*.py"):
        yield "cli", path


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)


def folder_of(name):
    """The folder that an imported name belongs to, or None for another library's."""
    package, folder, *_ = f"{name}.".split(".")
    if package != "medosjepa":
        return None
    return folder if folder in FLOOR_OF else "cli"  # the top package shares the top floor


def may_import(folder):
    floor = FLOOR_OF[folder]
    named = FLOORS[floor - 1][folder].split()
    assert all(FLOOR_OF[each] < floor for each in named)
    free = [each for each, number in FLOOR_OF.items() if number <= 2 and number < floor]
    return {None, folder, *named, *free}


def test_each_folder_imports_only_from_the_floors_below_it():
    upwards = [
        f"{path.relative_to(ROOT)} imports {name}"
        for folder, path in source_files()
        for name in imported_names(path)
        if folder_of(name) not in may_import(folder)
    ]
    assert not upwards, "\n".join(upwards)


def test_only_the_cli_prints_and_the_lowest_floors_need_no_torch():
    for folder, path in source_files():
        for name in imported_names(path) if folder != "cli" else ():
            library = name.split(".")[0]
            assert library not in ("", "typer", "rich"), f"{path} imports {name}"
            if folder in WITHOUT_TORCH and path.stem != "tensors":
                assert library != "torch", f"{path} imports torch"
                assert not name.startswith("medosjepa.video.tensors"), f"{path} needs torch"


def test_the_top_holds_no_module_and_no_folder_hides_a_public_function():
    modules = {path.name for path in (ROOT / "medosjepa").glob("*.py")}
    assert modules == {"__init__.py", "__main__.py"}
    assert not set(FLOOR_OF) & set(medosjepa.__all__)


@pytest.mark.parametrize(
    ("library", "faulty"),
    [("timm", "1.0.20"), ("pillow", "10.1"), ("av", "18.1"), ("torch", "2.9")],
)
def test_no_version_that_is_known_to_fail_is_accepted(library, faulty):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    (wanted,) = [each for each in map(Requirement, project["dependencies"]) if each.name == library]
    assert faulty not in wanted.specifier


def test_no_folder_but_the_lists_of_readers_and_commands_has_over_14_modules():
    sizes = Counter(path.parent for _, path in source_files() if path.stem != "__init__")
    assert {folder.name for folder, size in sizes.items() if size > 14} <= {"readers", "workflows"}
