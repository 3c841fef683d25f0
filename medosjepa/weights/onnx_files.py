"""Writing a module as an ONNX file, and running that file."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from medosjepa.core.errors import UserError
from medosjepa.core.storage.files import write_atomically

_MAX_BYTES = 2_000_000_000  # what one protobuf file can hold


def write_onnx(
    path: Path,
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    free_axes: Mapping[int, str],
    outputs: Sequence[str],
    description: str,
) -> None:
    """Write the graph that `module` runs on `inputs`. Their `free_axes` may have any size."""
    from onnxscript import optimizer

    if 4 * sum(parameter.numel() for parameter in module.parameters()) > _MAX_BYTES:
        raise UserError("This model is over the 2 GB that an ONNX file holds. Use --format timm.")
    # The exporter reports on packages and operators that a ViT does not use.
    for name in ("torch.onnx", "onnxscript"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=[dict(free_axes) for _ in inputs] if free_axes else None,
            opset_version=18,
            dynamo=True,
            verbose=False,
            optimize=False,
        )
    assert program is not None
    # The exporter's own optimiser also rewrites patterns, which is slow, and which runtimes do too.
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(program.model)
    for node in program.model.graph:
        node.metadata_props.clear()  # they hold stack traces, which reveal the user's paths
    program.model.doc_string = description
    write_atomically(path, program.model_proto.SerializeToString())


def onnx_runner(path: Path) -> Callable[[Mapping[str, Tensor]], list[np.ndarray]]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {name: each.numpy() for name, each in inputs.items()})
