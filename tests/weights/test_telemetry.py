import os
import subprocess
import sys

SWITCHES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")


def test_telemetry_is_off_before_any_library_that_has_it_is_imported():
    code = f"""
import os, sys, medosjepa
assert not {{"onnxruntime", "huggingface_hub", "torch"}} & set(sys.modules)
assert [os.environ.get(name) for name in {SWITCHES}] == ["1", "1"]
"""
    clean = {name: value for name, value in os.environ.items() if name not in SWITCHES}
    subprocess.run([sys.executable, "-c", code], env=clean, check=True)
