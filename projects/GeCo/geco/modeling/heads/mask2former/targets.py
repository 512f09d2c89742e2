"""Target masks for the mask losses, which read them only at sampled points."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from geco.modeling.batch import Batch
from geco.modeling.partial_labels import compute_posterior
from geco.utils.label_values import IGNORE


@dataclass(frozen=True)
class Targets:
    classes: Tensor  # (B, T), padded with -1
    masks: Tensor  # (B, T, H, W) of 0 and 1; a probability on partially labeled pixels
    ignored: Tensor  # (B, 1, H, W) of 0 and 1
    missing_classes: Tensor | None = None  # (B, C) true for classes that the image's dataset does not label
    fully_labeled: Tensor | None = None  # (B, 1, H, W) 1 where a pixel has none of `missing_classes`

    @classmethod
    def from_labels(cls, labels: Tensor, classes: Tensor, ignored_as_background: bool) -> Targets:
        """Build one mask per class. Outlier pixels are in none, so every mask learns to reject them."""
        labels = labels[:, None]
        masks = labels.short() == classes.short()[:, :, None, None]
        return cls(classes, masks.float(), ((labels == IGNORE) & (not ignored_as_background)).float())

    def with_partial_labels(self, batch: Batch, class_map: Tensor) -> Targets:
        """Return targets whose background mask is the posterior probability of background in `class_map`.

        The background target thus decreases wherever the model predicts a class that the dataset lacks.
        """
        background_index = batch.background_class.clamp_min(0)[:, None, None, None]
        posterior = compute_posterior(class_map, batch).take_along_dim(background_index, dim=1)
        posterior = F.interpolate(posterior, self.masks.shape[2:], mode="bilinear")
        is_partial = batch.is_partial[:, None]
        return replace(
            self,
            masks=self.masks * torch.where(is_partial, posterior, 1),
            missing_classes=batch.missing_classes,
            fully_labeled=(1 - self.ignored) * ~is_partial,
        )

    def sample_at(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, T, P) mask values at `points`, and the (B, 1, P) non-ignored fraction of each."""
        weights = 1 - sample_points(self.ignored, points, padding_mode="border")
        # Four bilinear weights need not add up to exactly 1.
        return sample_points(self.masks, points), weights * (weights > 1e-4)


def sample_points(maps: Tensor, points: Tensor, padding_mode: str = "zeros") -> Tensor:
    """Sample `maps` (B, n, H, W) bilinearly to (B, n, P), at `points` (B, P, 2): x, y from 0 to 1."""
    grid = 2 * points[:, None] - 1
    return F.grid_sample(maps, grid, padding_mode=padding_mode, align_corners=False)[:, :, 0]
