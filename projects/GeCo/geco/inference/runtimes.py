"""Running an ONNX model on the CPU, with as many threads as PyTorch has."""

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from geco.errors import GeCoError
from geco.utils.devices import has_native_bfloat16


class OnnxRuntime:
    name = "onnxruntime"

    def __init__(self, content: bytes) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3  # errors only
        options.add_session_config_entry("session.force_spinning_stop", "1")  # free the cores between calls
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def __call__(self, name: str, values: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        return self._session.run(list(outputs), {name: values})


class OpenVino:
    name = "OpenVINO"

    def __init__(self, content: bytes, allow_bfloat16: bool) -> None:
        core = _import_openvino().Core()
        precision = "bf16" if allow_bfloat16 and has_native_bfloat16(torch.device("cpu")) else "f32"
        settings = {
            "INFERENCE_PRECISION_HINT": precision,
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # or all processes on a machine would compete for its first cores
        }
        self._model = core.compile_model(core.read_model(content), "CPU", settings)

    def __call__(self, name: str, values: np.ndarray, outputs: Sequence[str]) -> list[np.ndarray]:
        results = self._model({name: values})
        return [results[output] for output in outputs]


def create_runtime(content: bytes, prefer_openvino: bool, allow_bfloat16: bool) -> OnnxRuntime | OpenVino:
    """Load the model `content` in the preferred runtime, or else in the one that is installed."""
    if find_spec("openvino") and (prefer_openvino or not find_spec("onnxruntime")):
        return OpenVino(content, allow_bfloat16)
    if not find_spec("onnxruntime"):
        raise GeCoError("An exported file needs a runtime. Run `pip install onnxruntime openvino`.")
    return OnnxRuntime(content)


def import_onnxruntime() -> Any:
    """Import onnxruntime with its telemetry disabled."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def _import_openvino() -> Any:
    """Import OpenVINO with its optional telemetry package hidden, which would report the import."""
    modules: dict[str, Any] = sys.modules
    is_hidden = modules.setdefault("openvino_telemetry", None) is None
    try:
        import openvino
    finally:
        if is_hidden:
            del modules["openvino_telemetry"]
    return openvino
