"""Running the installed test suite in processes of its own, and reading its report."""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from xml.etree import ElementTree

import torch

from medosjepa.compute.devices import free_bytes
from medosjepa.core.cpus import core_count
from medosjepa.core.observer import Observer
from medosjepa.core.text import counted

DEVICE_VARIABLE = "MEDOSJEPA_TEST_DEVICE"  # tells the tests' `device` fixture which one to use
# These are removed from the tests' environment, or the tests would act as a rank of `verify`, or
# take options that were meant for another suite.
_FOREIGN_VARIABLES = re.compile(
    r"(\w+_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+|PYTEST_\w+"
)
_MAX_WORKERS = 8  # each builds the shared fixtures again, so more gain little
_GPU_BYTES_PER_WORKER = 3e9  # its CUDA context and its largest test
_OUTCOME_LINE = re.compile(r"\[gw\d+\] \[ *(?P<percent>\d+)%\] (?P<outcome>[A-Z]+) (?P<test>.+)")


@dataclass
class SuiteResult:
    passed: int = 0
    on_device: int = 0  # tests that passed and used the `device` fixture
    failed: dict[str, str] = field(default_factory=dict)  # the message, by test name
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by test name


def run_suite(device: torch.device, observer: Observer, tests: Path | None = None) -> SuiteResult:
    """Run pytest on `tests`, by default the installed suite, and report its progress."""
    tests = tests or Path(str(resources.files("medosjepa.tests")))
    workers = _worker_count(device)
    observer.note(f"Running the test suite in {counted(workers, 'worker')}. This takes minutes.")
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        empty_ini = Path(scratch, "pytest.ini")  # empty, so that no other pytest config applies
        empty_ini.touch()
        command = [sys.executable, "-m", "pytest", str(tests), "-v", "--color=no"]
        command += ["-c", str(empty_ini), f"--rootdir={tests}", "-p", "no:cacheprovider"]
        command += [f"--junitxml={report}", f"--basetemp={Path(scratch, 'files')}"]
        command += [f"--numprocesses={workers}", "--dist=worksteal"]
        environment = {k: v for k, v in os.environ.items() if not _FOREIGN_VARIABLES.fullmatch(k)}
        environment |= {DEVICE_VARIABLE: str(device), "OMP_NUM_THREADS": "1"}
        last_line = ""
        with subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                last_line = line.strip() or last_line
                if ended := _OUTCOME_LINE.fullmatch(line.strip()):
                    test_file = Path(ended["test"].split("::")[0]).name
                    observer.progress("Testing", int(ended["percent"]), 100, test_file)
                    if ended["outcome"] in ("FAILED", "ERROR"):
                        observer.note(f"Failed: {ended['test']}.")
        result = _read_report(report, device) if report.exists() else SuiteResult()
    if process.returncode and not result.failed:
        result.failed["pytest"] = f"it ended with status {process.returncode}: {last_line}"
    return result


def _worker_count(device: torch.device) -> int:
    """One for each core, as far as the memory that others leave free on a GPU allows."""
    workers = min(core_count(), _MAX_WORKERS)
    if device.type == "cuda":
        workers = min(workers, int(free_bytes(device) / _GPU_BYTES_PER_WORKER))
    return max(workers, 1)


def _read_report(report: Path, device: torch.device) -> SuiteResult:
    """The outcomes in pytest's JUnit XML report."""
    result = SuiteResult()
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname')}::{case.get('name')}"
        if faults := case.findall("failure") + case.findall("error"):
            result.failed[name] = faults[0].get("message", "")
        elif skips := case.findall("skipped"):
            result.skipped[name] = skips[0].get("message", "")
        else:
            result.passed += 1
            result.on_device += any(
                (recorded.get("name"), recorded.get("value")) == ("device", str(device))
                for recorded in case.iter("property")
            )
    return result
