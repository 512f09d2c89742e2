"""The registry of anomaly scores. A higher score is more anomalous.

A score is a function whose parameters name the (..., K, H, W) maps that it reads. It returns (..., H, W).
"""

import inspect
import math
from collections.abc import Callable, Collection, Mapping

from detectron2.config import CfgNode
from detectron2.utils.registry import Registry
from torch import Tensor

from geco.config import NOVELTY
from geco.errors import GeCoError
from geco.utils.registry import get_registered

ANOMALY_SCORE_REGISTRY = Registry("ANOMALY_SCORE")


class Score:
    """A score and the names of its input maps.

    Args:
        function: by default, the one registered as `name`.
        available_maps: the names of the model's maps. If `logits` is among them, the baselines read it.
    """

    def __init__(
        self, name: str, function: Callable[..., Tensor] | None = None, available_maps: Collection[str] = ()
    ) -> None:
        self.name, self.is_novelty = name, name == NOVELTY
        self._function = function or get_registered(ANOMALY_SCORE_REGISTRY, name, "TEST.ANOMALY_SCORE")
        self.map_names = tuple(inspect.signature(self._function).parameters)
        if self._function in (max_logit, msp, entropy, energy) and "logits" not in available_maps:
            self.map_names = ("class_map",)  # the convention for Mask2Former, which has no per-pixel logits
        # The novelty map has a different offset in each window, so uniform blending would leave seams.
        self.tapered_maps: Collection[str] = {NOVELTY}

    def __call__(self, maps: Mapping[str, Tensor]) -> Tensor:
        return self._function(*(maps[name] for name in self.map_names))


def list_computable_scores(map_names: Collection[str]) -> list[Score]:
    scores = (Score(name, available_maps=map_names) for name, _ in ANOMALY_SCORE_REGISTRY)
    return [score for score in scores if all(name in map_names for name in score.map_names)]


def require_score_inputs(cfg: CfgNode, map_names: Collection[str]) -> None:
    """Raise unless TEST.ANOMALY_SCORE is computable from the head's `map_names` once training has ended."""
    if missing := set(Score(cfg.TEST.ANOMALY_SCORE).map_names) - {NOVELTY, *map_names}:
        raise GeCoError(
            f"The score {cfg.TEST.ANOMALY_SCORE} reads the map {missing.pop()}, which "
            f"{cfg.MODEL.SEM_SEG_HEAD.NAME} does not give. Choose another TEST.ANOMALY_SCORE."
        )


def apply_floor(anomaly: Tensor, threshold: float, typical_score: float, slope: float) -> Tensor:
    """Clamp one image's `anomaly` from below, at a level that rises with its median by `slope`.

    In a mostly unknown image, the textureless parts then count as unknown too. The level ends just above
    `threshold`, so that they still rank below the objects in other images.
    """
    margin, sample = threshold - typical_score, anomaly.flatten()[:: anomaly.numel() // 997 | 1]
    excess = sample.sort().values[len(sample) // 2] - threshold  # ONNX has no median
    return anomaly.maximum((slope * excess - margin).clamp_max(0.01 * margin) + threshold)


@ANOMALY_SCORE_REGISTRY.register()
def novelty(novelty: Tensor) -> Tensor:
    """Return the output of `geco.anomaly.novelty.Novelty`."""
    return novelty[..., 0, :, :]


@ANOMALY_SCORE_REGISTRY.register()
def rba(class_map: Tensor) -> Tensor:
    """Compute Rejected by All, -Σ_c tanh S_c, which is 0 where all class scores are 0."""
    return -class_map.tanh().sum(-3)


@ANOMALY_SCORE_REGISTRY.register()
def max_logit(logits: Tensor) -> Tensor:
    return -logits.amax(-3)


@ANOMALY_SCORE_REGISTRY.register()
def msp(logits: Tensor) -> Tensor:
    return 1 - logits.softmax(-3).amax(-3)


@ANOMALY_SCORE_REGISTRY.register()
def entropy(logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(-3)
    return -(log_p.exp() * log_p).sum(-3) / math.log(max(logits.shape[-3], 2))


@ANOMALY_SCORE_REGISTRY.register()
def energy(logits: Tensor) -> Tensor:
    return -logits.logsumexp(-3)


@ANOMALY_SCORE_REGISTRY.register()
def eam(claim: Tensor) -> Tensor:
    """Compute 1 - Σ_q m_q · max_c P_q(c). Mask2Former gives the sum as the map `claim`."""
    return 1 - claim[..., 0, :, :]
