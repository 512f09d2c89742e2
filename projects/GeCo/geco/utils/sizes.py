"""Image sizes, always as (height, width)."""

Size = tuple[int, int]


def compute_fit_scale(size: Size, short: float, long: float) -> float:
    """Return the largest factor that keeps the sides of `size` within `short` and `long`."""
    return min(short / min(size), long / max(size))


def scale_size(size: Size, factor: float) -> Size:
    """Return `size` times `factor`, rounded as in MMSegmentation, and at least 1×1."""
    return max(1, int(size[0] * factor + 0.5)), max(1, int(size[1] * factor + 0.5))


def round_up_to_multiple(size: Size, step: int, min_steps: int = 4) -> Size:
    """Round `size` up to multiples of `step`. `min_steps` of 4 keeps a pyramid's coarsest level nonempty."""
    rows, columns = (max(min_steps, -(-side // step)) * step for side in size)
    return rows, columns
