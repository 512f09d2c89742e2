"""The ONNX back end: an exported file and its metadata."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from geco.anomaly.scores import ANOMALY_SCORE_REGISTRY, Score
from geco.errors import GeCoError
from geco.inference.runtimes import create_runtime
from geco.tiling.windows import Maps
from geco.utils.sizes import Size, round_up_to_multiple

INPUT, OUTPUTS = "images", ("scores", "anomaly")
FRAME_INPUT, FRAME_OUTPUTS = "frame", ("labels", "anomaly", "scores")
_CONFIG_KEYS = {  # by metadata key
    "anomaly_score": "TEST.ANOMALY_SCORE",
    "anomaly_smoothing": "TEST.ANOMALY_SMOOTHING",
    "floor_slope": "MODEL.NOVELTY.FLOOR_SLOPE",
    "snap_to_edges": "TEST.SNAP_TO_EDGES",
    "scale": "INPUT.SCALE",
    "typical_size": "INPUT.TYPICAL_SIZE",
    "max_short_side": "INPUT.MIN_SIZE_TEST",
    "max_long_side": "INPUT.MAX_SIZE_TEST",
    "test_aspect": "INPUT.TEST_ASPECT",
    "window_overlap": "TEST.WINDOW_OVERLAP",
    "mirrored_classes": "INPUT.MIRRORED_CLASSES",
    "resampling": "INPUT.RESAMPLING",
    "range": "INPUT.RANGE",
    "bands": "INPUT.BANDS",
    "pixel_mean": "MODEL.PIXEL_MEAN",
}
# For no limit, a file stores a large number where the config has 0, so that its readers need no special case.
_SIZE_LIMITS, _NO_LIMIT = ("max_short_side", "max_long_side"), 10**9


class OnnxBackend:
    """Runs a window graph when called, or a frame graph through `predict_frame`.

    Attributes:
        size: of the window or, if `takes_frames`, of the frame.
    """

    device = torch.device("cpu")

    def __init__(self, content: bytes, path: Path, allow_bfloat16: bool = False) -> None:
        model, self.path = _parse_model(content, path), path
        self.metadata = _read_metadata(model, path)
        self.takes_frames = "working_size" in self.metadata
        shape = [side.dim_value for side in model.graph.input[0].type.tensor_type.shape.dim]
        self.size: Size = (shape[0], shape[1]) if self.takes_frames else (shape[2], shape[3])
        if "size_step" in self.metadata:
            declare_size(model, ("height", "width"))
            content = model.SerializeToString()
        prefer_openvino = self.takes_frames and "int8" not in self.metadata
        try:
            self.runtime = create_runtime(content, prefer_openvino, allow_bfloat16)
        except GeCoError:
            raise
        except Exception as error:  # the runtimes' errors have no common base class
            raise GeCoError(f"{path} is damaged, or too new for the runtime: {error}") from error

    def get_config_values(self) -> dict[str, Any]:
        """Return the config values that the file was exported with, by dotted key."""
        metadata = self.metadata | {key: 0 for key in _SIZE_LIMITS if self.metadata.get(key) == _NO_LIMIT}
        values = {key: metadata[name] for name, key in _CONFIG_KEYS.items() if name in metadata}
        values["TEST.ONE_PASS_PIXELS"] = metadata.get("one_pass_pixels", 0)
        return values if self.takes_frames else values | {"INPUT.CROP.SIZE": list(self.size)}

    def get_score(self) -> Score:
        """Return the score of the blended maps if the file gives its inputs, or else the file's `anomaly`."""
        name = self.metadata["anomaly_score"]
        if self.metadata["outputs_score_inputs"] and name in ANOMALY_SCORE_REGISTRY:
            score = Score(name)
            if score.is_novelty or score.map_names == ("class_map",):
                return score
        return Score(name, lambda anomaly: anomaly[..., 0, :, :])

    def predict_frame(self, frame: np.ndarray) -> list[Tensor]:
        """Return the labels, anomaly scores and class map of `frame` (*size, 3)."""
        outputs = self.runtime(FRAME_INPUT, np.ascontiguousarray(frame), FRAME_OUTPUTS)
        return list(map(torch.from_numpy, outputs))

    def __call__(self, images: Tensor, names: tuple[str, ...]) -> Maps:
        """Pad `images` as in training, and run them. Any name but `class_map` gets the output `anomaly`."""
        (height, width), step = images.shape[2:], self.metadata.get("size_step")
        size = round_up_to_multiple((height, width), step) if step else self.size
        padded = np.empty((len(images), 3, *size), np.float32)
        padded[:] = np.array(self.metadata["pixel_mean"], np.float32)[:, None, None]
        padded[..., :height, :width] = images.numpy()
        outputs = self.runtime(INPUT, padded, OUTPUTS)
        scores, anomaly = (torch.from_numpy(output)[..., :height, :width] for output in outputs)
        return {name: scores if name == "class_map" else anomaly[:, None] for name in names}


def convert_to_metadata(config_values: Mapping[str, Any]) -> dict[str, Any]:
    metadata = {name: config_values[key] for name, key in _CONFIG_KEYS.items()}
    return metadata | {name: metadata[name] or _NO_LIMIT for name in _SIZE_LIMITS}


def declare_size(model: Any, size: Sequence[int | str]) -> None:
    """Set the height and width of a window graph's inputs and outputs, to numbers or to symbolic names."""
    del model.graph.value_info[:]
    for tensor in (*model.graph.input, *model.graph.output):
        for side, value in zip(tensor.type.tensor_type.shape.dim[-2:], size, strict=True):
            setattr(side, "dim_param" if isinstance(value, str) else "dim_value", value)


def _parse_model(content: bytes, path: Path) -> Any:
    if not find_spec("onnx"):
        raise GeCoError(f"{path} needs the `export` extra. Run `pip install onnx onnxruntime openvino`.")
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_from_string(content)
    except DecodeError as error:
        raise GeCoError(f"{path} is truncated, damaged or no ONNX model. Copy it again.") from error
    constants = (attribute.t for node in model.graph.node for attribute in node.attribute)
    if any(tensor.external_data for tensor in (*model.graph.initializer, *constants)):
        raise GeCoError(f"{path} refers to other files, which GeCo does not read. Export it again.")
    return model


def _read_metadata(model: Any, path: Path) -> dict[str, Any]:
    metadata = {}
    for entry in model.metadata_props:
        with suppress(ValueError):  # other tools add entries that are not JSON
            metadata[entry.key] = json.loads(entry.value)
    if not {"class_names", "class_colors", "anomaly_score"} <= metadata.keys():
        raise GeCoError(f"{path} does not come from `geco export`, or has lost its metadata.")
    return _migrate_metadata(metadata)


def _migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Add the entries that earlier releases did not write, with the values that they implied."""
    implied = {
        "unknown_threshold": None,
        "typical_score": None,
        "weak_score": True,
        "floor_slope": 7.0,
        "outputs_score_inputs": "anomaly_smoothing" in metadata and "working_size" not in metadata,
    }
    return implied | metadata | {"pixel_mean": metadata.get("pixel_mean") or [124, 116, 104]}
