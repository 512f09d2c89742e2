"""`Segmenter`: a trained model with its classes and anomaly threshold. Every predicting command uses it."""

import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast, overload

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from PIL import Image
from torch import Tensor

from geco.anomaly.scores import Score, apply_floor
from geco.anomaly.settings import NoveltySettings
from geco.checkpoint import Checkpoint, resolve_score_name, resolve_test_config, uses_fallback_score
from geco.config import (
    KEYS,
    Overrides,
    Role,
    StoredConfig,
    override_config,
    resolve_config,
    validate_overrides,
)
from geco.data import Dataset, IntensityMapping, MaskedImage, read_masked_image, to_masked_image
from geco.errors import GeCoError
from geco.inference.onnx_backend import OnnxBackend
from geco.inference.segmentation import MIN_REGION_AREA, Segmentation
from geco.ops.labels import upsample_argmax
from geco.tiling.pipeline import InferencePipeline, MapScore, get_size
from geco.tiling.windows import Maps, Pixels, resize_maps
from geco.utils.io import format_os_error
from geco.utils.label_values import IGNORE, OUTLIER
from geco.utils.resampling import resize_image
from geco.utils.sizes import Size
from geco.visualization.overlays import UNKNOWN_ENTRY, Palette, draw_heatmap, make_ignore_entry

if TYPE_CHECKING:  # importing the modeling libraries would slow the start of an exported model
    from geco.inference.torch_backend import TorchBackend

logger = logging.getLogger(__name__)

ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray | MaskedImage

# A window graph fixes the keys with these prefixes, and a frame graph all keys, except the configurable ones.
_FIXED_PREFIXES = (
    "INPUT.CROP.",
    "TEST.ANOMALY_",
    "TEST.WINDOW",
    "TEST.ONE_PASS",
    "TEST.SNAP",
    "SOLVER.",
    "MODEL.VIT.",
)
_CONFIGURABLE_KEYS = ("INPUT.RANGE", "INPUT.BANDS", "MODEL.DEVICE", "SOLVER.AMP.ENABLED")


class Segmenter(InferencePipeline):
    """Predicts a class and an anomaly score for every pixel of an image.

    Example:
        segmenter = Segmenter.load("model_final.pth")
        result = segmenter("street.jpg")
        road = result.labels == segmenter.classes.index("road")

    Attributes:
        classes: the class names, by id.
        colors: their RGB colors.
        threshold: the anomaly score above which a pixel counts as unknown, if the model has one.
    """

    model: TorchBackend | OnnxBackend

    def __init__(
        self,
        model: TorchBackend | OnnxBackend,
        cfg: CfgNode,
        classes: Sequence[str],
        colors: Iterable[Sequence[int]],
        score: Score,
        threshold: float | None,
        typical_score: float | None,
        is_fallback_score: bool = False,
    ) -> None:
        super().__init__(model, model.device, cfg, len(classes))
        self.classes, self.colors = list(classes), [(red, green, blue) for red, green, blue in colors]
        entries = list(zip(self.classes, self.colors, strict=True))
        special = {OUTLIER: UNKNOWN_ENTRY, IGNORE: ("no data", make_ignore_entry(entries)[1])}
        self.legend: Palette = dict(enumerate(entries)) | special
        self.intensity_mapping = IntensityMapping.from_config(cfg)
        self.score, self.threshold, self.typical_score = score, threshold, typical_score
        self.is_fallback_score, self._novelty_settings = is_fallback_score, NoveltySettings.from_config(cfg)
        self._last_image: np.ndarray | None = None
        self._last_class_map: Tensor | None = None

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | None = None,
        overrides: Overrides = (),
        *,
        scale: float | None = None,
    ) -> Segmenter:
        """Load a checkpoint or an exported `.onnx` file.

        Args:
            device: `cpu`, `cuda` or `cuda:N`. By default a GPU if there is one.
            overrides: config values by dotted key, such as `{"TEST.ANOMALY_SCORE": "eam"}`.
            scale: resize every image by this factor, however large it is.
        """
        path = Path(path).expanduser()
        values = validate_overrides(overrides) | ({"MODEL.DEVICE": str(device)} if device else {})
        values |= {} if scale is None else validate_overrides({"INPUT.SCALE": scale}, "`scale`")
        try:
            if path.suffix.lower() == ".onnx":
                return _load_exported(path, values)
            checkpoint = Checkpoint.load(path)
        except OSError as error:
            raise GeCoError(f"Cannot read {format_os_error(error)}.") from error
        return cls.from_checkpoint(checkpoint, resolve_test_config(checkpoint, values))

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, cfg: CfgNode) -> Self:
        from geco.inference.torch_backend import TorchBackend

        model, names, colors = TorchBackend(checkpoint, cfg), checkpoint.class_names, checkpoint.class_colors
        return cls(model, cfg, names, colors, *_select_score(checkpoint, cfg, model))

    @property
    def torch_backend(self) -> TorchBackend:
        """`model`, for a segmenter that was built from a checkpoint."""
        return cast("TorchBackend", self.model)

    def calibrate(self, checkpoint: Checkpoint, datasets: Sequence[Dataset]) -> Checkpoint:
        """Calibrate this segmenter on its training `datasets`. Return its `checkpoint` with the result."""
        from geco.anomaly.calibration import calibrate, select_calibration_images

        backend, images = self.torch_backend, select_calibration_images(self.cfg, datasets)
        backend.reset_graphs()
        checkpoint = calibrate(checkpoint, backend.network, self, images)
        selection = _select_score(checkpoint, self.cfg, backend)
        self.score, self.threshold, self.typical_score, self.is_fallback_score = selection
        return checkpoint

    @overload
    def __call__(self, image: ImageInput) -> Segmentation: ...
    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...]) -> list[Segmentation]: ...

    def __call__(self, image: Any) -> Any:
        """Segment a file, a PIL image or an H×W×3 uint8 RGB array, of any size. A list gives a list."""
        if isinstance(image, list | tuple):
            return list(map(self._segment_image, image))
        return self._segment_image(image)

    def labels(self, image: ImageInput) -> np.ndarray:
        """Return only the H×W labels, which saves the time and memory of the anomaly scores."""
        masked = self._read_image(image)
        return self.run_inference(masked.pixels, nodata=masked.nodata)[0].cpu().numpy()

    def run_inference(
        self,
        image: np.ndarray,
        scores: Sequence[Score] = (),
        dataset: Dataset | None = None,
        nodata: np.ndarray | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return (H, W) labels and (len(scores), H, W) anomaly maps, on the model's device.

        Args:
            dataset: its published test size replaces the working size, unless the scale has no limits.
            nodata: (H, W) bool. These pixels get the label IGNORE, and the image's lowest anomaly score.
        """
        test_size = None
        if dataset and math.isfinite(self.scale.max_short_side):
            test_size = dataset.get_test_size(get_size(image), max(self.windows.size))
        self._last_image, self._last_class_map = image, None
        labels, anomalies, self._last_class_map = self.predict_image(image, scores, test_size)
        mask = None if nodata is None else torch.from_numpy(nodata).to(self.device)
        for score, anomaly in zip(scores, anomalies, strict=True):
            if mask is None:
                anomaly.copy_(self.apply_image_level_floor(score, anomaly))
            elif not mask.all():  # the floor follows the median, which no-data pixels must not raise
                anomaly[~mask] = self.apply_image_level_floor(score, anomaly[~mask])
        if mask is None:
            return labels, anomalies
        # Below the threshold, even if every pixel with data is above it.
        lowest = anomalies.amin((1, 2), keepdim=True).clamp_max(self.compute_display_range()[0])
        return labels.masked_fill(mask, IGNORE), torch.where(mask, lowest, anomalies)

    def apply_image_level_floor(self, score: Score, anomaly: Tensor) -> Tensor:
        slope = self._novelty_settings.floor_slope
        if not (score.is_novelty and slope) or self.threshold is None or self.typical_score is None:
            return anomaly
        return apply_floor(anomaly, self.threshold, self.typical_score, slope)

    def compute_display_range(self) -> tuple[float, float]:
        """Return the scores to draw as black and as brightest, which are the same for all images."""
        threshold, typical, names = self.threshold, self.typical_score, self.score.map_names
        if threshold is not None and typical is not None and typical < threshold:
            return typical, 2 * threshold - typical
        if not set(names) <= {"class_map", "claim"}:
            return (-1, 1) if threshold is None else (threshold - 1, threshold + 1)
        extremes = torch.zeros(len(self.classes), 1, 2)  # a pixel of exactly one class, and one of none
        extremes[0, 0, 0] = 1
        low, high = self.score(dict.fromkeys(names, extremes))[0].tolist()
        # Scores above the threshold must be distinguishable from black.
        return low if threshold is None else min(low, threshold - (high - threshold) / 8), high

    def draw_heatmap(self, anomaly: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Draw `anomaly` over the display range or, without a calibration, that of the pixels with data."""
        if self.typical_score is None:
            return draw_heatmap(anomaly, *cv2.minMaxLoc(anomaly, (labels != IGNORE).view(np.uint8))[:2])
        return draw_heatmap(anomaly, *self.compute_display_range())

    def warn_if_fallback_score(self) -> None:
        if self.is_fallback_score:
            self.warn_once(
                "fallback score",
                f"This model's score, {self.score.name}, is known to miss unknown objects. `geco calibrate` "
                "gives its checkpoint the default score, from a few images without unknown objects.",
            )

    def _segment_image(self, image: ImageInput) -> Segmentation:
        self.warn_if_fallback_score()
        masked = self._read_image(image)
        pixels = masked.pixels.copy() if masked.pixels is image else masked.pixels  # the caller may reuse it
        outputs = self.run_inference(pixels, [self.score], nodata=masked.nodata)
        labels, (anomaly,) = (output.cpu().numpy() for output in outputs)
        min_area = MIN_REGION_AREA * labels.size / math.prod(self._get_working_size(get_size(pixels)))
        probabilities = partial(self._compute_probabilities, pixels)
        return Segmentation(labels, anomaly, self.threshold, pixels, min_area, self.legend, probabilities)

    def _get_working_size(self, size: Size) -> Size:
        return self.scale(size)

    def _compute_probabilities(self, image: np.ndarray) -> np.ndarray:
        class_map = self._last_class_map
        if class_map is None or image is not self._last_image:
            class_map = self.predict_maps(image)["class_map"]
        scores = resize_maps(class_map, get_size(image)) + 1e-30  # all class scores of a pixel can be 0
        return scores.div_(scores.sum(0)).contiguous().cpu().numpy()

    def _read_image(self, image: ImageInput) -> MaskedImage:
        if isinstance(image, MaskedImage):
            return image
        if isinstance(image, str | os.PathLike):
            return read_masked_image(Path(image), self.intensity_mapping)
        if isinstance(image, Image.Image):
            return to_masked_image(image, self.intensity_mapping)
        if not isinstance(image, np.ndarray):
            raise GeCoError(
                f"Cannot segment a {type(image).__name__}. Pass a path, PIL image or NumPy array."
            )
        if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8 or not image.size:
            raise GeCoError(
                f"Cannot segment a {image.dtype} array of shape {image.shape}. Pass H×W×3 uint8 RGB values."
            )
        return MaskedImage(image)


class FrameSegmenter(Segmenter):
    """Runs a frame graph, which contains the pipeline for one image size."""

    model: OnnxBackend

    def predict_image(
        self, image: np.ndarray, scores: Sequence[MapScore], working_size: Size | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        size, (height, width) = get_size(image), self.model.size
        labels, anomaly, class_map = self.model.predict_frame(resize_image(image, self.model.size))
        if size != self.model.size:
            message = f"An image of {size[1]}×{size[0]} is resized to {width}×{height}, the exported size."
            self.warn_once("resized", message)
            labels = upsample_argmax(class_map, size)
        return labels, resize_maps(anomaly[None], size)[: len(scores)], class_map

    def predict_maps(
        self, image: Pixels, scores: Sequence[MapScore] = (), working_size: Size | None = None
    ) -> Maps:
        return {"class_map": self.predict_image(np.asarray(image), ())[2]}

    def _get_working_size(self, size: Size) -> Size:
        return tuple(self.model.metadata["working_size"])


def _select_score(
    checkpoint: Checkpoint, cfg: CfgNode, model: TorchBackend
) -> tuple[Score, float | None, float | None, bool]:
    """Return the anomaly score, its threshold, its typical value and whether it is a fallback."""
    name = resolve_score_name(checkpoint, cfg.TEST.ANOMALY_SCORE)
    score = Score(name, available_maps=model.network.list_map_names())
    is_fallback = uses_fallback_score(checkpoint) and not score.is_novelty
    return score, checkpoint.unknown_thresholds.get(name), checkpoint.typical_scores.get(name), is_fallback


def _load_exported(path: Path, overrides: Mapping[str, Any]) -> Segmenter:
    model = OnnxBackend(path.read_bytes(), path, overrides.get("SOLVER.AMP.ENABLED", True))
    fixed = {key for key in KEYS if Role.TEST in KEYS[key].role and key not in _CONFIGURABLE_KEYS}
    if not model.takes_frames:
        fixed = {key for key in fixed if key.startswith(_FIXED_PREFIXES)} - {"TEST.WINDOW_OVERLAP"}
    cfg = resolve_config(None, overrides, StoredConfig(model.get_config_values(), path, fixed_keys=fixed))
    if overrides.get("MODEL.DEVICE", "cpu") != "cpu":
        logger.warning("%s runs on the CPU: GeCo runs exported files on no other device.", path)
    score, metadata = model.get_score(), model.metadata
    if score.map_names != ("class_map",):  # the graph has smoothed its output `anomaly`
        cfg = override_config(cfg, {"TEST.ANOMALY_SMOOTHING": False})
    if model.takes_frames:  # and a frame graph has applied the floor
        cfg = override_config(cfg, {"MODEL.NOVELTY.FLOOR_SLOPE": 0})
    calibration = metadata["unknown_threshold"], metadata["typical_score"], metadata["weak_score"]
    segmenter_type = FrameSegmenter if model.takes_frames else Segmenter
    return segmenter_type(model, cfg, metadata["class_names"], metadata["class_colors"], score, *calibration)
