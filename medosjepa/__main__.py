import runpy

runpy.run_module("medosjepa.cli.app", run_name="__main__")
