"""Frame-by-frame video encoding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from geco.data.decoding.video import Frame, get_default_colorspace
from geco.errors import GeCoError
from geco.utils.resampling import resize_image
from geco.utils.sizes import Size, scale_size

# For each suffix that can be written, FFmpeg's name of the container.
CONTAINERS = {".avi": "avi", ".m4v": "mp4", ".mkv": "matroska", ".mov": "mov", ".mp4": "mp4"}
_TIME_BASE = Fraction(1, 90_000)
_BT709, _LIMITED_RANGE = 1, 1  # FFmpeg's enum values


@contextmanager
def open_video_writer(path: Path, rate: Fraction, suffix: str = ".mp4") -> Iterator[Callable[[Frame], None]]:
    """Yield a function that appends a frame, at its timestamp, to the H.264 video `path`.

    The video has the size of the first frame. Frames of another size are letterboxed.
    """
    import av

    # AVI has no timestamps, only a frame rate.
    time_base, last_pts = 1 / rate if suffix.lower() == ".avi" else _TIME_BASE, -1
    durations: dict[int, int] = {}  # by pts, for the frames that are still in the encoder
    stream: Any = None
    size: Size | None = None

    def encode_frame(frame: av.VideoFrame | None) -> None:
        for packet in stream.encode(frame):
            packet.duration = durations.pop(packet.pts, 0)
            container.mux(packet)

    def append_frame(frame: Frame) -> None:
        nonlocal stream, last_pts, size
        height, width = size = size or (frame.pixels.shape[0], frame.pixels.shape[1])
        pixels = _letterbox_image(frame.pixels, size)
        # The codec needs even sides.
        pixels = cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        if stream is None:
            stream = container.add_stream(
                "libx264", rate.limit_denominator(65_535), {"preset": "veryfast", "bf": "0"}
            )
            stream.cctx.height, stream.cctx.width = pixels.shape[:2]
            stream.cctx.time_base = stream.time_base = time_base
            # With this matrix, the colors are also correct in players that ignore the tags.
            stream.cctx.colorspace = get_default_colorspace((stream.cctx.height, stream.cctx.width))
            stream.cctx.color_primaries = stream.cctx.color_trc = _BT709
            stream.cctx.color_range = _LIMITED_RANGE
        video_frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
            format="yuv420p", dst_colorspace=stream.cctx.colorspace, dst_color_range=_LIMITED_RANGE
        )
        video_frame.pts = last_pts = max(last_pts + 1, round(frame.start / time_base))
        video_frame.time_base, durations[last_pts] = time_base, max(1, round(frame.duration / time_base))
        encode_frame(video_frame)

    try:
        with path.open("wb") as file, av.open(file, "w", CONTAINERS[suffix.lower()]) as container:
            yield append_frame
            if stream is not None:
                encode_frame(None)
    except av.FFmpegError as error:
        raise GeCoError(f"Cannot write a video in {path.parent}: {error.strerror}.") from error


def _letterbox_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Scale `image` to fit `size` at its own aspect ratio, centered on black."""
    height, width = image.shape[:2]
    if (height, width) == size:
        return image
    height, width = scale_size((height, width), min(size[0] / height, size[1] / width))
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    canvas = np.zeros((*size, 3), np.uint8)
    canvas[top : top + height, left : left + width] = resize_image(image, (height, width))
    return canvas
