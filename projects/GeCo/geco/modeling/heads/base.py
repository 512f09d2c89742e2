"""The interface of a segmentation head and of its prediction."""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from geco.errors import GeCoError
from geco.modeling.batch import Batch
from geco.utils.sizes import Size

Features = Mapping[str, Tensor]


class Prediction:
    """Named (B, K, h, w) maps, read as float32. Each covers the full image, at any resolution.

    `class_map` is (B, C, h, w), non-negative, and near zero for all classes on a pixel of no known class:
    sigmoids qualify, a softmax does not. `maps` are further inputs of losses and anomaly scores.
    """

    features: Features  # the backbone's output, set by the network

    def __init__(self, class_map: Tensor, **maps: Tensor) -> None:
        self._maps = {"class_map": class_map, **maps}

    @property
    def names(self) -> Iterable[str]:
        return self._maps.keys()

    @property
    def unrefined(self) -> Prediction:
        """The head's prediction, before any refiner."""
        return self

    @property
    def class_map(self) -> Tensor:
        return self["class_map"]

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._maps:
            raise GeCoError(f"The head returns no map named {name}, only {', '.join(self.names)}.")
        return self._maps[name].float()

    def resize_maps(self, size: Size, names: Sequence[str]) -> dict[str, Tensor]:
        return {name: F.interpolate(self[name], size, mode="bilinear") for name in names}


class Head(nn.Module):
    """Maps backbone features to a prediction, and defines the losses that train it."""

    classifier_name: ClassVar[str] = "classifier"  # the layer, if any, whose first C rows are the classes
    graphable: ClassVar[bool] = False  # whether it may be captured in a CUDA graph
    embedding_width: int | None = None  # channels of the map `embedding`, which the contrastive loss reads
    class_means: Tensor | None  # (C, D) means of the L2-normalized last tokens; None until training ends

    def __init__(self, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> None:
        super().__init__()
        self.num_classes: int = cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES
        self.register_buffer("class_means", None)

    def forward(self, features: Features, images: Tensor) -> Prediction:
        """Predict from `features` and the backbone's input `images` (B, 3, H, W). Runs under autocast."""
        raise NotImplementedError

    def losses(self, prediction: Prediction, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted scalar losses by name. Runs in float32."""
        raise NotImplementedError

    def compute_embedding(self, features: Features, images: Tensor) -> Tensor:
        """Return only the map `embedding`. A subclass may override this to skip its other layers."""
        return self(features, images)["embedding"]
