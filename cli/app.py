"""The entry point of the `medosjepa` command, which registers the subcommands."""

import os
import signal
from typing import Annotated

import typer

import medosjepa

from .commands import (
    demo,
    embeddings,
    export,
    finetune,
    flow,
    following,
    labels,
    predict,
    prepare,
    pretrain,
    probe,
    segment,
    table,
    verify,
)
from .early_checks import checked_early

app = typer.Typer(
    help="Learn motion and content from unlabelled surgical video. Research software, "
    "not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    pretrain.pretrain,
    labels.labels,
    probe.probe,
    finetune.finetune,
    table.table,
    predict.predict,
    segment.segment,
    following.instruments,
    embeddings.encode,
    embeddings.search,
    flow.flow,
    following.track,
    export.export,
    prepare.prepare,
    verify.verify,
    demo.demo,
):
    app.command()(checked_early(command))


def _show_version(requested: bool) -> None:
    if requested:
        print(f"medosjepa {medosjepa.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Our own messages say what is wrong with an image, so OpenCV's are silenced.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")
    # SIGTERM acts like Ctrl-C, except under torchrun. There it must also be able to kill a rank
    # that is blocked waiting for a dead one.
    if "LOCAL_RANK" not in os.environ:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    app(prog_name="medosjepa")


if __name__ == "__main__":
    main()
