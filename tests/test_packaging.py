import ast
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import medosjepa

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = {"medosjepa": "", "cli": "cli", "presets": "presets", "tests": "tests"}
# The folders that each folder may import, besides `core`. A folder names only earlier ones.
MAY_IMPORT = {
    "core": "",
    "compute": "",
    "video": "",
    "archive": "video",
    "datasets": "video",
    "datasets.readers": "video datasets",
    "synthetic": "compute video",
    "optical_flow.network": "compute",
    "optical_flow": "compute video optical_flow.network",
    "mcjepa": "compute optical_flow.network",
    "medos": "compute video optical_flow mcjepa",
    "weights": "mcjepa medos",
    "inference": "compute video datasets mcjepa medos weights",
    "tracking": "compute video datasets datasets.readers optical_flow.network mcjepa inference",
    "evaluation": "compute video datasets mcjepa medos weights inference",
    "reporting": "compute video datasets mcjepa inference evaluation",
    "training": "compute weights",
    "pretraining.data": "compute archive synthetic",
    "pretraining.objectives": "compute optical_flow mcjepa weights pretraining.data",
}
MAY_IMPORT["finetuning"] = " ".join(name for name in MAY_IMPORT if "pretraining" not in name)
MAY_IMPORT["pretraining"] = " ".join(name for name in MAY_IMPORT if name != "finetuning")
for name in ("workflows", "cli", "cli.commands"):
    MAY_IMPORT[name] = " ".join(MAY_IMPORT)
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
    """Each module of the product below a folder: its folder's dotted name, and its path."""
    for path in (ROOT / "medosjepa").glob("*/**/*.py"):
        yield ".".join(path.parent.relative_to(ROOT / "medosjepa").parts), path
    for path in (ROOT / "cli").rglob("*.py"):
        yield ".".join(path.parent.relative_to(ROOT).parts), path


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)


def folder_of(name):
    """The folder that an imported name belongs to, or None for another library's."""
    if name in [f"medosjepa.{public}" for public in medosjepa.__all__]:
        return "workflows"  # a public name is for the layers at the top
    owners = [folder for folder in MAY_IMPORT if f"{name}.".startswith(f"medosjepa.{folder}.")]
    return max(owners, key=len, default=None)


def test_each_folder_imports_only_what_it_may():
    for folder, path in source_files():
        assert folder in MAY_IMPORT, f"add {folder} to MAY_IMPORT"
        allowed = {None, "core", folder, *MAY_IMPORT[folder].split()}
        for name in imported_names(path):
            assert folder_of(name) in allowed, f"{path} imports {name}"
            if not folder.startswith("cli"):
                library = name.split(".")[0]
                assert library not in ("", "typer", "rich"), f"{path} imports {name}"
                if folder in WITHOUT_TORCH and path.stem != "tensors":
                    assert library != "torch", f"{path} imports torch"
                    assert not name.startswith("medosjepa.video.tensors"), f"{path} needs torch"


def test_the_top_holds_no_module_and_no_folder_hides_a_public_function():
    modules = {path.name for path in (ROOT / "medosjepa").glob("*.py")}
    assert modules == {"__init__.py", "__main__.py"}
    assert not set(MAY_IMPORT) & set(medosjepa.__all__)


@pytest.mark.parametrize(
    ("library", "faulty"),
    [("timm", "1.0.20"), ("pillow", "10.1"), ("av", "17.0"), ("torch", "2.9")],
)
def test_no_version_that_is_known_to_fail_is_accepted(library, faulty):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    (wanted,) = [each for each in map(Requirement, project["dependencies"]) if each.name == library]
    assert faulty not in wanted.specifier
