"""Comparing an exported file's outputs with PyTorch's."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from geco.errors import GeCoError
from geco.export_onnx.graphs import FrameGraph, Graph
from geco.inference.onnx_backend import OnnxBackend
from geco.utils.resampling import resize_image

# Quantization changes labels at boundaries and near ties, so its strict limit is on the confident pixels.
_METRICS = ("label mismatch", "confident label mismatch", "relative score error")
_FLOAT_LIMITS, _INT8_LIMITS = (0.001, 1.0, 0.001), (0.15, 0.01, 0.25)
_CONFIDENT_MARGIN = 0.3  # of PyTorch's class over the file's, relative to the sum of the class scores
_MIN_ANOMALY_SCALE = 0.05  # for the relative error, as anomaly scores may be near zero

Outputs = tuple[Tensor, Tensor, Tensor]  # labels, anomaly scores, and (B, C, h, w) class scores


def verify_export(graph: Graph, exported: OnnxBackend, images: Sequence[np.ndarray]) -> float:
    """Return the fraction of mismatched labels on `images`, or raise if a metric exceeds its limit."""
    batches = torch.tensor([_compute_metrics(*pair) for pair in _run_both(graph, exported, images)])
    if exported.metadata.get("int8"):
        metrics, limits = batches.mean(0), _INT8_LIMITS
        remedy = "Omit --int8, or verify it on your images with --images"
    else:  # a defect may affect only one size or batch
        metrics, limits, remedy = batches.amax(0), _FLOAT_LIMITS, "Upgrade torch and the `export` extra"
    rows = zip(_METRICS, metrics.tolist(), limits, strict=True)
    # Negated, so that NaN fails too.
    if failures := [
        f"{name} {value:.2%} (limit {limit:.2%})" for name, value, limit in rows if not value <= limit
    ]:
        raise GeCoError(
            f"ONNX verification failed for {exported.path} (runtime={exported.runtime.name}): "
            f"{', '.join(failures)}. No file was written. {remedy}."
        )
    return float(batches[:, 0].mean())


def _compute_metrics(onnx_outputs: Outputs, torch_outputs: Outputs) -> list[Tensor]:
    """Compute `_METRICS` as means: rounding can flip an attention mask's cell, which changes a few scores."""
    (onnx_labels, onnx_anomaly, onnx_scores), (labels, anomaly, scores) = onnx_outputs, torch_outputs
    margin = scores.amax(1) - scores.gather(1, onnx_scores.argmax(1, keepdim=True))[:, 0]
    score_error = (onnx_scores - scores).abs().mean() / scores.abs().mean().clamp_min(1e-30)
    anomaly_error = (onnx_anomaly - anomaly).abs().mean() / anomaly.abs().mean().clamp_min(_MIN_ANOMALY_SCALE)
    mismatches = onnx_labels != labels, margin > _CONFIDENT_MARGIN * scores.sum(1)
    return [*(mask.float().mean() for mask in mismatches), score_error.maximum(anomaly_error)]


def _run_both(
    graph: Graph, exported: OnnxBackend, images: Sequence[np.ndarray]
) -> Iterator[tuple[Outputs, Outputs]]:
    """Yield the ONNX and PyTorch outputs. Windows come in batch sizes and shapes that were not traced."""
    if isinstance(graph, FrameGraph):
        for image in images:
            frame = np.array(resize_image(image, graph.size))
            actual, expected = exported.predict_frame(frame), graph(torch.from_numpy(frame))
            yield (actual[0], actual[1], actual[2][None]), (expected[0], expected[1], expected[2][None])
        return
    step = exported.metadata.get("size_step", 0)
    batches = [(images[:1], (4 * step, 13 * step) if step else exported.size)]
    batches += [(images[start : start + 3], exported.size) for start in range(1, len(images), 3)]
    for batch, size in batches:
        resized = np.stack([resize_image(image, size) for image in batch])
        pixels = torch.from_numpy(resized).permute(0, 3, 1, 2).float().contiguous()
        onnx_scores, onnx_anomaly = exported(pixels, ("class_map", "anomaly")).values()
        scores, anomaly = graph(pixels)
        yield (onnx_scores.argmax(1), onnx_anomaly[:, 0], onnx_scores), (scores.argmax(1), anomaly, scores)
