"""Mask2Former's prediction: a class and a mask for each of Q queries, in each of L layers."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from geco.modeling.heads.base import Prediction
from geco.ops.layers import split_reduction_axis
from geco.utils.sizes import Size

_MASK_SUMS = ("class_map", "claim")


class QueryPrediction(Prediction):
    """Masks stay factorized, as most are needed only at a few points. The methods require autocast to be off.

    Its maps are `class_map` = Σ_q P_q(c) · m_q, `claim` = Σ_q max_c P_q(c) · m_q, and `embedding`.
    """

    names = (*_MASK_SUMS, "embedding")

    def __init__(self, class_logits: Tensor, mask_embeddings: Tensor, mask_features: Tensor) -> None:
        self.class_logits = class_logits  # (L, B, Q, C + 1), no-object last
        self.mask_embeddings = mask_embeddings  # (L, B, Q, D)
        self.mask_features = mask_features  # (B, D, h, w)
        self._maps = {"embedding": mask_features}

    def __getitem__(self, name: str) -> Tensor:
        if name in _MASK_SUMS and name not in self._maps:
            masks = split_reduction_axis(self._compute_last_mask_logits().sigmoid())
            scores = masks @ self._compute_query_weights(name)[:, None]
            self._maps[name] = scores.flatten(1, 2).mT.unflatten(2, self.mask_features.shape[2:])
        return super().__getitem__(name)

    def resize_maps(self, size: Size, names: Sequence[str]) -> dict[str, Tensor]:
        """Resize the masks before their sigmoid, as Mask2Former does."""
        logits = self._compute_last_mask_logits().unflatten(1, self.mask_features.shape[2:])
        masks = F.interpolate(logits.permute(0, 3, 1, 2), size, mode="bilinear").sigmoid_().flatten(2).mT
        sums = {
            name: (masks @ self._compute_query_weights(name)).mT.unflatten(2, size)
            for name in names
            if name in _MASK_SUMS
        }
        return sums | super().resize_maps(size, [name for name in names if name not in sums])

    def compute_mask_logits(self, embeddings: Tensor) -> Tensor:
        """Return the (B, n, h, w) mask logits of `embeddings` (B, n, D)."""
        features = self.mask_features.flatten(2)
        return (embeddings.to(features.dtype) @ features).unflatten(2, self.mask_features.shape[2:])

    def _compute_query_weights(self, name: str) -> Tensor:
        """Return the (B, Q, K) weights of the last layer's masks in the map `name`."""
        probabilities = self.class_logits[-1].float().softmax(-1)[..., :-1]
        return probabilities if name == "class_map" else probabilities.amax(-1, keepdim=True)

    def _compute_last_mask_logits(self) -> Tensor:
        """Return (B, h·w, Q) logits in float32. With the queries last, resizing is vectorized over them."""
        return (self.mask_features.flatten(2).mT @ self.mask_embeddings[-1].mT).float()
