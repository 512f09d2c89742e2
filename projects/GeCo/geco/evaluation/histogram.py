"""Counts of anomaly scores in fixed bins, and the ranking metrics computed from them.

A float's *key* is its bit pattern as an integer that sorts as the floats do. A bin is a range of keys, so
no score range is needed, the order of the images does not matter, and the histograms of all ranks add up.
"""

import mmap
from collections.abc import Callable, Iterator
from itertools import batched

import torch
from detectron2.utils import comm
from torch import Tensor

from geco.errors import GeCoError
from geco.utils.distributed import sum_over_ranks
from geco.utils.label_values import IGNORE, OUTLIER


def _compute_keys(bits: Tensor) -> Tensor:
    """Return magnitude times sign of int16 or int32 bit patterns, so that -0.0 ties with 0.0."""
    limits = torch.iinfo(bits.dtype)
    return (bits & limits.max) * ((bits >> (limits.bits - 1)) | 1)


_DROPPED_BITS = 9  # of a float32 key: the width of most bins is 2⁻¹⁴ of their score
# A confident model's scores saturate: RbA at -tanh 1, max logit at -1, energy near -3, and the others
# just below 1. A wide bin there would tie several percent of the pixels, so each float has a separate bin.
_EXACT_RANGES = _compute_keys(torch.tensor([[-4.0, -0.5], [0.5, 1.0625]]).view(torch.int32)).tolist()
_BLOCK_BITS = 14  # bins are stored in blocks, and only the blocks in use are read or communicated
_BLOCK_SIZE = 2**_BLOCK_BITS
_CPU_CHUNK_SIZE = 2**17  # pixels whose intermediate tensors stay in the cache


def compute_float32_bins(scores: Tensor) -> Tensor:
    """Return each score's bin, which is monotonic in the score."""
    keys = _compute_keys(scores.float().view(torch.int32))
    bins = (keys >> _DROPPED_BITS).add_(2 ** (31 - _DROPPED_BITS))
    for low, high in _EXACT_RANGES:
        bins += keys.clamp(low, high).sub_(low)
    return bins


def compute_float16_bins(scores: Tensor) -> Tensor:
    """Return each score's bin in [0, 2**16), with one bin for each float16."""
    limit = torch.finfo(torch.float16).max
    return _compute_keys(scores.clamp(-limit, limit).half().view(torch.int16)).int().add_(2**15)


class ScoreHistogram:
    """The number of inliers and outliers in each bin of `compute_bins`.

    The float32 table has a fixed 0.7 GB. On a CPU, only the pages that scores fall into take up memory.
    """

    def __init__(self, compute_bins: Callable[[Tensor], Tensor] = compute_float32_bins) -> None:
        self._compute_bins = compute_bins
        block_count = (int(compute_bins(torch.tensor(torch.finfo(torch.float32).max))) >> _BLOCK_BITS) + 1
        # The operating system zeroes mapped memory page by page on first use; `calloc` may touch it all.
        pages = mmap.mmap(-1, (block_count << _BLOCK_BITS) * 2 * 8, access=mmap.ACCESS_COPY)
        self._counts = torch.frombuffer(pages, dtype=torch.int64).view(block_count, -1, 2)
        self._used = torch.zeros(block_count, dtype=torch.int64)

    def add(self, scores: Tensor, labels: Tensor, source: str = "an image") -> None:
        """Count the `scores` of the image `source` on their device. Higher is more anomalous.

        In `labels`, of the same shape, OUTLIER is an anomaly, IGNORE is void and all else is an inlier.
        """
        if scores.numel() and not torch.stack(scores.aminmax()).isfinite().all():
            raise GeCoError(
                f"The anomaly score of {source} is NaN or infinite at {int((~scores.isfinite()).sum())} "
                "pixels. The model's weights have probably diverged: check the losses of its training."
            )
        self._move_to(scores.device)
        scores, labels = scores.flatten(), labels.flatten().to(scores.device)
        chunk_size = _CPU_CHUNK_SIZE if scores.is_cpu else max(len(scores), 1)
        for chunk, truth in zip(scores.split(chunk_size), labels.split(chunk_size), strict=True):
            bins = self._compute_bins(chunk)
            self._used += torch.bincount(bins >> _BLOCK_BITS, minlength=len(self._used))
            # Void adds zero, which is cheaper than selecting the other pixels.
            self._counts.view(-1).index_add_(0, bins * 2 + (truth == OUTLIER), (truth != IGNORE).long())

    def all_reduce(self) -> ScoreHistogram:
        """Return the sum over all ranks, each of which must call this. No other method communicates."""
        if comm.get_world_size() == 1:
            return self
        total = ScoreHistogram(self._compute_bins)
        total._used = sum_over_ranks(self._used)
        blocks = total._list_used_blocks()
        total._counts[blocks] = sum_over_ranks(self._counts[blocks])
        return total

    def count_pixels(self) -> tuple[int, int]:
        """Return the numbers of inlier and of outlier pixels."""
        inliers, outliers = (
            sum(int(counts[:, column].sum()) for _, counts in self._iterate_blocks()) for column in (0, 1)
        )
        return inliers, outliers

    def compute_metrics(self) -> dict[str, float]:
        """Return AP, FPR95 and AUROC as fractions, with outliers as the positives. Requires both classes.

        Pixels in one bin are tied. FPR95 is taken at the first threshold with a recall of 95% or more.
        """
        (_, outliers, tied_inliers, false_positives), negatives = self._compute_curve()
        true_positives = outliers.cumsum(dim=0)
        positives = true_positives[-1]
        index_95 = torch.searchsorted(20 * true_positives, 19 * positives)  # integers, so 95% is exact
        return {
            "AP": float(outliers @ (true_positives / (true_positives + false_positives)) / positives),
            "FPR95": float(false_positives[index_95] / negatives),
            "AUROC": 1 - float(outliers @ (false_positives - tied_inliers / 2) / positives / negatives),
        }

    def find_best_f1_bin(self) -> int:
        """Return the lowest flagged bin of the threshold with the best pixel F1. Requires outliers."""
        (bins, outliers, _, false_positives), _ = self._compute_curve()
        true_positives = outliers.cumsum(dim=0)
        return int(bins[(true_positives / (true_positives + false_positives + true_positives[-1])).argmax()])

    def _compute_curve(self) -> tuple[Tensor, int]:
        """Return (4, T) float64 for the T bins that have outliers, highest first, and the inlier count.

        Its rows are the bin, its outliers, its inliers, and the inliers in it or above it.
        """
        columns, inlier_count = [], 0
        for blocks, counts in self._iterate_blocks():
            inliers, outliers = counts.unbind(dim=1)
            cumulative = inliers.cumsum(dim=0).add_(inlier_count)
            offsets = outliers.nonzero()[:, 0]  # recall changes only at these bins
            bins = offsets.new_tensor(blocks)[offsets // _BLOCK_SIZE] * _BLOCK_SIZE + offsets % _BLOCK_SIZE
            columns.append(torch.stack([bins, outliers[offsets], inliers[offsets], cumulative[offsets]]))
            inlier_count = int(cumulative[-1])
        curve = torch.cat(columns, dim=1).flip(1).double()
        curve[3] = inlier_count - curve[3] + curve[2]
        return curve, inlier_count

    def _list_used_blocks(self) -> list[int]:
        return self._used.nonzero()[:, 0].tolist()

    def _iterate_blocks(self) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Yield the used blocks' indices and their (bins, 2) counts, in order, a few megabytes at a time."""
        for blocks in batched(self._list_used_blocks(), 8, strict=False):
            yield blocks, torch.cat([self._counts[block] for block in blocks])

    def _move_to(self, device: torch.device) -> None:
        if self._counts.device != device:
            blocks = self._list_used_blocks()
            counts = torch.zeros_like(self._counts, device=device)
            counts[blocks] = self._counts[blocks].to(device)
            self._counts, self._used = counts, self._used.to(device)
