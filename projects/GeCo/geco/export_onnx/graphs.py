"""The modules that are exported: the model for one window, or the pipeline for a frame."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from geco.errors import GeCoError
from geco.inference.segmenter import Segmenter
from geco.tiling.pipeline import InferencePipeline, get_size, list_required_maps
from geco.tiling.windows import MAX_UNTILED_PIXELS, Pixels, SlidingWindows, resize_maps
from geco.utils.sizes import Size

_MAX_FRAME_SCORES = 1 << 29  # pixels times classes
_MAX_WEIGHT_BYTES = 2**31 - 2**25  # protobuf's limit for a message, less an allowance for the nodes


def require_serializable(weight_bytes: int, model_name: object) -> None:
    """Raise unless `weight_bytes` of weights fit in one ONNX file."""
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise GeCoError(
            f"Cannot export {model_name}: its float32 weights take {weight_bytes / 2**30:.1f} GiB, and an "
            "ONNX file is limited to 2 GiB, also as the input of --int8. Run the checkpoint itself with "
            "`geco predict`, or train and export a smaller backbone, such as that of the config `large`."
        )


class Graph(nn.Module):
    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self.segmenter, self.network = segmenter, segmenter.torch_backend.network  # registers the weights
        self.eval()

    def count_weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))


class WindowGraph(Graph):
    """(B, 3, H, W) RGB from 0 to 255 -> (B, C, H, W) class scores and (B, H, W) anomaly scores."""

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        score = self.segmenter.score
        maps = self.network.window_maps(images, list_required_maps([score]))
        return maps["class_map"], self.segmenter.smooth_scores(score(maps))


class FrameGraph(Graph):
    """(H, W, 3) uint8 RGB -> (H, W) uint8 labels and anomaly scores, and (C, h, w) class scores."""

    def __init__(self, segmenter: Segmenter, size: Size) -> None:
        super().__init__(segmenter)
        self.size, self.working_size, class_count = size, segmenter.scale(size), len(segmenter.classes)
        if (
            math.prod(self.working_size) > MAX_UNTILED_PIXELS
            or math.prod(size) * class_count > _MAX_FRAME_SCORES
        ):
            raise GeCoError(
                f"A frame of {size[1]}×{size[0]} is too large for one graph. Pass a smaller --size or "
                "--scale, or omit --size."
            )
        self.pipeline = InferencePipeline(
            self.network.window_maps, segmenter.device, segmenter.cfg, class_count
        )
        self.pipeline.windows = _TraceableWindows.from_config(segmenter.cfg, class_count)

    def forward(self, frame: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        score = self.segmenter.score
        labels, (anomaly,), class_map = self.pipeline.predict_tile(frame, [score], self.working_size)
        return labels, self.segmenter.apply_image_level_floor(score, anomaly), class_map


class _TraceableWindows(SlidingWindows):
    """Resizes with tensor operations instead of OpenCV."""

    def resize_pixels(self, image: Pixels, size: Size, device: torch.device) -> Tensor:
        pixels = torch.as_tensor(image).float().permute(2, 0, 1)  # TensorRT accepts uint8 only in a Cast
        uses_area = self.area_resampling and all(np.less_equal(size, get_size(image)))
        pixels = resize_by_area(pixels, size) if uses_area else resize_maps(pixels, size)
        return (pixels + 0.003).round()  # halves are common, and every runtime must round them alike


def resize_by_area(pixels: Tensor, size: Size) -> Tensor:
    """Downscale (3, H, W) as OpenCV's INTER_AREA does, which ONNX lacks, by weighted sums of rows."""
    for length in size:
        edges = np.linspace(0, pixels.shape[1], length + 1)
        total: Tensor | float = 0.0
        for offset in range(math.ceil(edges[1]) + 1):
            rows = np.floor(edges[:-1]) + offset
            weights = (np.minimum(rows + 1, edges[1:]) - np.maximum(rows, edges[:-1])).clip(0) / edges[1]
            if weights.any():
                indices = torch.from_numpy(rows.clip(max=edges[-1] - 1).astype(np.int64))
                row_weights = torch.from_numpy(weights.astype(np.float32))[:, None]
                total = total + pixels.index_select(1, indices) * row_weights
        pixels = torch.as_tensor(total).mT
    return pixels
