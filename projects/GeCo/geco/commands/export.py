"""`geco export`."""

import importlib.util
import logging
from collections.abc import Sequence

import numpy as np

from geco.checkpoint import Checkpoint, resolve_test_config
from geco.commands.arguments import (
    OneOrMore,
    PathLike,
    command,
    get_checkpoint_id,
    merge_arguments,
    parse_path,
    parse_paths,
)
from geco.commands.inputs import find_sources
from geco.config import Overrides
from geco.data import IntensityMapping, open_dataset, read_image, resolve_intensity_mapping, sample_evenly
from geco.errors import GeCoError
from geco.export_onnx.graphs import FrameGraph, WindowGraph, require_serializable
from geco.export_onnx.tracing import quantize_model, trace_graph
from geco.export_onnx.verification import verify_export
from geco.inference.onnx_backend import OnnxBackend
from geco.inference.runtimes import import_onnxruntime
from geco.inference.segmenter import Segmenter
from geco.utils.io import open_manifest

logger = logging.getLogger(__name__)

# The graph is traced on the CPU, in float32 and without test-time augmentation.
_FIXED_VALUES = {"MODEL.DEVICE": "cpu", "SOLVER.AMP.ENABLED": False, "TEST.AUG.ENABLED": False}
_UNUSED_KEYS = ("TEST.AUG.SCALES", "TEST.AUG.FLIP", "SOLVER.CUDA_GRAPHS")
_EXPORT_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
_SCENE_COUNT, _MAX_IMAGES = 4, 8


@command
def export(
    checkpoint: PathLike,
    output: PathLike,
    *,
    size: Sequence[int] | None = None,
    int8: bool = False,
    images: OneOrMore | None = None,
    scale: float | None = None,
    overwrite: bool = False,
    device: str | None = None,
    overrides: Overrides = (),
) -> None:
    """Write the model as an ONNX file, after verifying that a runtime reproduces PyTorch's outputs.

    Args:
        size: the height and width of the input frames. Without it, the graph takes windows.
        int8: quantize the backbone.
        images: files or directories to verify the export on, instead of generated scenes.
    """
    path, output = parse_path(checkpoint, "The checkpoint"), parse_path(output, "--output")
    if missing := [name for name in _EXPORT_PACKAGES if not importlib.util.find_spec(name)]:
        raise GeCoError(
            f"Exporting needs the `export` extra, and this environment lacks {', '.join(missing)}. "
            f"Run `pip install {' '.join(missing)}`."
        )
    if output.suffix.lower() != ".onnx":
        raise GeCoError(f"--output is {output}, but must name an .onnx file, such as model.onnx.")
    if size is not None and (np.shape(size) != (2,) or not all(isinstance(s, int) and s > 0 for s in size)):
        raise GeCoError(f"`size` is {size!r}. Pass the frames' height and width, such as (720, 1280).")
    values = merge_arguments(overrides, device, scale)
    for key, value in values.items():
        if key in _UNUSED_KEYS or _FIXED_VALUES.get(key, value) != value:
            raise GeCoError(
                f"{key} would have no effect: the graph is traced on the CPU, in float32 and without "
                "test-time augmentation. Omit it."
            )
    input_id = get_checkpoint_id(path, output)
    with open_manifest(output.parent, "export", overwrite, output.name) as manifest:
        manifest.check_writable({output: input_id}, [path])

        stored = Checkpoint.load(path)
        segmenter = Segmenter.from_checkpoint(stored, resolve_test_config(stored, values | _FIXED_VALUES))
        segmenter.warn_if_fallback_score()
        test_images = _read_test_images(images, segmenter.intensity_mapping)
        graph = WindowGraph(segmenter) if size is None else FrameGraph(segmenter, (size[0], size[1]))
        require_serializable(graph.count_weight_bytes(), path)
        if isinstance(graph, FrameGraph):
            sides = *graph.size[::-1], *graph.working_size[::-1]
            logger.info("Exporting frames of %d×%d, processed at %d×%d", *sides)
        else:
            logger.info("Exporting a window of %d×%d pixels", *segmenter.windows.size[::-1])
        import_onnxruntime()  # before the exporter does, with telemetry
        content = (quantize_model(trace_graph(graph)) if int8 else trace_graph(graph)).SerializeToString()
        exported = OnnxBackend(content, output)
        mismatch = verify_export(graph, exported, test_images)
        manifest.write_files({output: content}, input_id)
    logger.info(
        "Wrote %s (%.0f MB). In %s, %.2f%% of the pixels of %d %s get another label than in PyTorch.",
        *(output, len(content) / 1e6, exported.runtime.name, 100 * mismatch, len(test_images)),
        "generated scenes" if images is None else "of your images",
    )


def _read_test_images(images: OneOrMore | None, mapping: IntensityMapping) -> list[np.ndarray]:
    if images is None:
        scenes = open_dataset("scenes_clear")
        return [scenes.read(record)[0] for record in scenes.records[:_SCENE_COUNT]]
    sources = find_sources(parse_paths(images, "--images"))
    if not (paths := [source.path for source in sources if not source.is_video]):
        raise GeCoError("--images contains only videos. Pass images, such as a few of their frames.")
    mapping = resolve_intensity_mapping(mapping, paths)
    return [read_image(path, mapping) for path in sample_evenly(paths, _MAX_IMAGES)]
