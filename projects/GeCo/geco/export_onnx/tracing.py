"""Tracing a graph into an ONNX model with metadata, and quantizing that model."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim

from geco.config import flatten_config
from geco.errors import GeCoError
from geco.export_onnx.graphs import FrameGraph, Graph, WindowGraph, require_serializable
from geco.inference import onnx_backend
from geco.inference.onnx_backend import FRAME_INPUT, FRAME_OUTPUTS, INPUT, OUTPUTS

_OPSET = 18


def trace_graph(graph: Graph) -> Any:
    """Return `graph` as an `onnx.ModelProto`."""
    if isinstance(graph, FrameGraph):
        model = _export_model(graph, torch.zeros(*graph.size, 3, dtype=torch.uint8))
        _cast_labels_from_float(model)
        return _add_metadata(model, graph, working_size=graph.working_size)
    windows, step = graph.segmenter.windows, graph.network.backbone.size_divisibility
    if windows.one_pass_pixels and step > 1 and not any(side % step for side in windows.size):
        # The file declares the window size, but accepts any multiple of `step` for one-pass inference.
        with suppress(torch.onnx.OnnxExporterError):  # not every head allows it
            sides = {axis: step * Dim(name, min=5) for axis, name in ((2, "rows"), (3, "columns"))}
            model = _export_model(graph, torch.zeros(2, 3, 9 * step, 11 * step), {0: "batch"} | sides)
            onnx_backend.declare_size(model, windows.size)
            return _add_metadata(model, graph, size_step=step, one_pass_pixels=windows.one_pass_pixels)
    model = _export_model(graph, torch.zeros(2, 3, *windows.size), {0: "batch"})
    return _add_metadata(model, graph)


def quantize_model(model: Any) -> Any:
    """Quantize the transformer blocks' weights to int8. Activations are scaled dynamically."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    weights = {tensor.name: tensor for tensor in model.graph.initializer if ".blocks." in tensor.name}
    for node in list(model.graph.node):  # fold the concatenation of q, k and v into an initializer
        if node.op_type == "Concat" and all(name in weights for name in node.input):
            joined = np.concatenate([onnx.numpy_helper.to_array(weights[name]) for name in node.input])
            weights[node.output[0]] = onnx.numpy_helper.from_array(joined, node.output[0])
            model.graph.initializer.append(weights[node.output[0]])
            model.graph.node.remove(node)
    used = {name for node in model.graph.node for name in node.input}
    for name in weights.keys() - used:
        model.graph.initializer.remove(weights[name])
    gemms = (node for node in model.graph.node if node.op_type == "Gemm" and node.input[1] in weights)
    names = [f"{node.name}_MatMul" for node in gemms]  # as the quantizer renames them
    if not names:
        raise GeCoError("--int8 quantizes a transformer's blocks, and this backbone has none. Omit it.")
    with tempfile.TemporaryDirectory() as directory, _suppress_logs():
        path = Path(directory, "model.onnx")
        # Seven bits: with eight, sums overflow on processors without VNNI.
        options = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}
        quantize_dynamic(model, path, ["MatMul"], nodes_to_quantize=names, **options)
        result = onnx.load(path)
    result.metadata_props.add(key="int8", value="true")
    for index in reversed(range(len(result.metadata_props))):
        if result.metadata_props[index].key.startswith("onnx."):  # the quantizer's entry is not JSON
            del result.metadata_props[index]
    return result


def _export_model(graph: Graph, example: Tensor, dynamic_axes: Any = None) -> Any:
    name, outputs = (FRAME_INPUT, FRAME_OUTPUTS) if isinstance(graph, FrameGraph) else (INPUT, OUTPUTS)
    with _suppress_logs():
        program = torch.onnx.export(
            graph,
            (example,),
            input_names=[name],
            output_names=list(outputs),
            dynamic_shapes=dynamic_axes and (dynamic_axes,),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    # Constant folding can add to the weights.
    tensors = [value.const_value for value in program.model.graph.initializers.values()]
    require_serializable(sum(tensor.nbytes for tensor in tensors if tensor is not None), "the traced model")
    _decompose_sigmoids(program.model)
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with local paths
    return program.model_proto


def _add_metadata(model: Any, graph: Graph, **extra: Any) -> Any:
    """Store in `model` the settings that its user needs, each as JSON."""
    segmenter = graph.segmenter
    values = onnx_backend.convert_to_metadata(dict(flatten_config(segmenter.cfg))) | {
        "anomaly_score": segmenter.score.name,
        "class_names": segmenter.classes,
        "class_colors": segmenter.colors,
        "unknown_threshold": segmenter.threshold,
        "typical_score": segmenter.typical_score,
        "weak_score": segmenter.is_fallback_score,
        "outputs_score_inputs": isinstance(graph, WindowGraph) and "logits" not in segmenter.score.map_names,
    }
    for key, value in (values | extra).items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    return model


def _decompose_sigmoids(model: Any) -> None:
    """Avoid onnxruntime's Sigmoid, whose error of about 1e-7 changes the argmax where all masks are 0."""
    from onnxscript.rewriter import pattern

    pattern.RewriteRule(
        lambda op, x: op.Sigmoid(x),
        lambda op, x: op.Reciprocal(op.Add(op.Exp(op.Neg(x)), op.Constant(value_float=1.0))),
    ).apply_to_model(model)


def _cast_labels_from_float(model: Any) -> None:
    """Cast the integer labels through float, as TensorRT casts to a uint8 output only from that."""
    import onnx

    nodes = model.graph.node
    index = next(index for index, node in enumerate(nodes) if FRAME_OUTPUTS[0] in node.output)
    integer_labels, nodes[index].input[0] = nodes[index].input[0], "float_labels"
    cast = onnx.helper.make_node("Cast", [integer_labels], ["float_labels"], to=onnx.TensorProto.FLOAT)
    nodes.insert(index, cast)


@contextmanager
def _suppress_logs() -> Iterator[None]:
    """Silence the exporter's warnings about its internals. `verify_export` checks the result."""
    root, previous_level = logging.root, logging.root.manager.disable
    root.addHandler(handler := logging.NullHandler())  # or the quantizer would configure the caller's logging
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
        root.removeHandler(handler)
