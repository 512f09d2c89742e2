"""Decoding video frames with the timing, colors and orientation that a player uses."""

import heapq
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from geco.data.decoding.image_file import Raster
from geco.data.decoding.intensity import IntensityMapping, compute_depth_range, measure_intensity
from geco.errors import GeCoError
from geco.utils.sizes import Size

if TYPE_CHECKING:
    import av

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = (
    *(".3gp", ".avi", ".flv", ".h264", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg"),
    *(".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
)
# This excludes playlists, which could refer to any other file, whatever their suffix.
_CONTAINERS = "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts,mpegvideo,m4v,h264,hevc,mxf,yuv4mpegpipe"
_EXACT_DURATION_CONTAINERS = ("mov", "matroska", "avi")  # the others estimate it, or include the audio
_HDR_TRANSFERS, _BT709 = (16, 18), 1  # PQ and HLG, as ITU-T H.273 numbers them
_UNSPECIFIED, _BT601 = 2, 6  # color matrices of H.273
_SENSOR_FORMATS = ("gray16le", "gray16be")  # raw values, which need an intensity mapping
_MAX_B_FRAMES = 16  # consecutive ones, in FFmpeg's and x264's encoders
_UNDECODABLE = "is damaged, or is not a video that FFmpeg can decode. Copy it again, or convert it to H.264."


class Frame(NamedTuple):
    pixels: np.ndarray  # (H, W, 3) RGB
    start: Fraction  # seconds after the start of the first frame
    duration: Fraction


class VideoReader:
    """Iterates over the frames of `path`, from the first keyframe on. Frames may differ in size.

    Corrupt frames are concealed or dropped, which `require_complete` reports afterwards.
    `mapping` applies to 16-bit frames; if it has no range, a first pass measures the video's bit depth.
    One in `stride` frames is yielded, with `stride` times its duration.
    """

    def __init__(self, path: Path, mapping: IntensityMapping, stride: int = 1) -> None:
        self.path, self._mapping, self._stride = path, mapping, stride
        self._decoded_count = self._corrupt_count = self._skipped_count = 0
        self._end_time = self._skipped_seconds = Fraction(0)
        self._aspect_ratios: dict[Size, Fraction] = {}  # of a pixel, by frame size
        with self._open_stream() as stream:
            self.frame_rate = Fraction(stream.average_rate or stream.guessed_rate or 25)  # the average
            self._duration = _read_duration(stream)
            self._is_duration_exact = stream.container.format.name.startswith(_EXACT_DURATION_CONTAINERS)
            self._has_sensor_values = stream.cctx.pix_fmt in _SENSOR_FORMATS
        self.frame_count = round(self._duration * self.frame_rate) or None  # an estimate

    def __iter__(self) -> Iterator[Frame]:
        from av.format import Flags
        from av.video.reformatter import VideoReformatter

        if self._has_sensor_values and not self._mapping.range:
            with self._open_stream() as stream:
                rasters = map(_to_raster, self._decode_frames(stream))
                stats = [measure_intensity(raster, self.path) for raster in rasters]
            self._mapping = IntensityMapping(compute_depth_range(list(filter(None, stats))))
        with self._open_stream() as stream:
            reformatter, origin, start = VideoReformatter(), None, Fraction(-1)
            options, frames = self._get_conversion_options(stream), self._decode_frames(stream)
            if stream.cctx.has_b_frames and not stream.container.format.flags & Flags.ts_discont.value:
                frames = _sort_timestamps(frames)
            for frame in frames:
                if not self._decoded_count:
                    self._record_start(frame, stream)
                # A transport stream's timestamps may be missing, or restart where two recordings are joined.
                time = None if frame.pts is None else frame.pts * stream.time_base
                if time is not None and (origin is None or time - origin <= start):
                    origin = time - self._end_time
                start = self._end_time if time is None or origin is None else time - origin
                duration = frame.duration * stream.time_base if frame.duration else 1 / self.frame_rate
                self._end_time = start + duration
                self._decoded_count += 1
                self._corrupt_count += frame.is_corrupt  # the decoder has concealed an error
                if (self._decoded_count - 1) % self._stride == 0:
                    pixels = _apply_display_matrix(self._convert_to_rgb(frame, reformatter, options), frame)
                    yield Frame(pixels, start, duration * self._stride)
        if not self._decoded_count:
            raise GeCoError(f"{self.path} {_UNDECODABLE}")

    def require_complete(self) -> None:
        """Raise, after iteration, if frames were lost. The tolerance allows for a cut between two frames."""
        missing_seconds = self._duration - self._skipped_seconds - self._end_time
        if self._is_duration_exact and missing_seconds > 2 / self.frame_rate:
            raise GeCoError(
                f"{self.path} ends after {self._decoded_count} of its {self.frame_count} frames, so its "
                "results are incomplete. Copy or download it again."
            )
        if self._corrupt_count:
            raise GeCoError(
                f"{self.path} is damaged: {self._corrupt_count} of its frames had decoding errors, which may "
                f"affect later frames. {self._decoded_count} frames have results. Copy it again."
            )

    @contextmanager
    def _open_stream(self) -> Iterator[Any]:
        import av  # slow to import, and most jobs have no video

        try:
            if not self.path.stat().st_size:
                raise GeCoError(f"{self.path} is empty. Copy it again.")
            # A file object, because FFmpeg parses a name such as `10:30.mp4` as a URL.
            with (
                self.path.open("rb") as file,
                av.open(file, container_options={"format_whitelist": _CONTAINERS}) as container,
            ):
                if (stream := container.streams.best("video")) is None or stream.cctx is None:
                    raise GeCoError(f"{self.path} {_UNDECODABLE}")
                yield stream
        except av.FFmpegError as error:
            raise GeCoError(f"{self.path} {_UNDECODABLE}") from error
        except OSError as error:
            raise GeCoError(f"{self.path} cannot be read: {error.strerror}. Check permissions.") from error

    def _decode_frames(self, stream: Any) -> Iterator[av.VideoFrame]:
        import av

        codec, has_keyframe = stream.cctx, False
        self._corrupt_count = self._skipped_count = 0
        # The container's aspect ratio overrides the codec's, but describes only the first frame size.
        self._aspect_ratios[codec.height, codec.width] = Fraction(stream.sample_aspect_ratio or 1)
        try:
            for packet in stream.container.demux(stream):
                has_keyframe |= packet.is_keyframe
                if not has_keyframe:  # its reference frames are not in the file
                    self._skipped_count += 1
                    continue
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    self._corrupt_count += 1
                    continue
                size = codec.height, codec.width
                self._aspect_ratios.setdefault(size, Fraction(codec.sample_aspect_ratio or 1))
                yield from frames
        except av.FFmpegError:  # the container is truncated here
            self._corrupt_count += 1
            yield from stream.decode(None)

    def _record_start(self, first_frame: av.VideoFrame, stream: Any) -> None:
        if first_frame.pts is not None:
            self._skipped_seconds = (first_frame.pts - (stream.start_time or 0)) * stream.time_base
        if self._skipped_count:
            logger.warning(
                "%s starts between keyframes, so its first %d frames cannot be decoded. "
                "It is read from the first keyframe, which becomes frame 0.",
                *(self.path, self._skipped_count),
            )

    def _get_conversion_options(self, stream: Any) -> dict[str, int]:
        """Return the options of `reformat` that convert `stream` to standard dynamic range."""
        if stream.cctx.color_trc not in _HDR_TRANSFERS:
            return {}
        logger.warning("%s is HDR video, whose colors are only approximated. Export it as SDR.", self.path)
        return {"dst_color_trc": _BT709, "dst_color_primaries": _BT709}

    def _convert_to_rgb(self, frame: av.VideoFrame, reformatter: Any, options: dict[str, int]) -> np.ndarray:
        if frame.format.name in _SENSOR_FORMATS:
            return self._mapping.to_rgb(_to_raster(frame), self.path)
        size = frame.height, frame.width
        if frame.colorspace == _UNSPECIFIED:
            frame.colorspace = get_default_colorspace(size)
        width = round(frame.width * self._aspect_ratios.get(size, 1))
        return reformatter.reformat(frame, width=width, format="rgb24", **options).to_ndarray()


def get_default_colorspace(size: Size) -> int:
    """Return the color matrix that players assume for untagged video: BT.709 for HD, otherwise BT.601."""
    return _BT709 if size[0] > 576 or size[1] >= 1280 else _BT601


def _to_raster(frame: av.VideoFrame) -> Raster:
    return Raster(np.atleast_3d(frame.to_ndarray()))


def _sort_timestamps(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yield `frames`, which are in presentation order, with their `pts` reassigned in ascending order.

    AVI and ASF, and files remuxed from them, timestamp their packets in decoding order.
    """
    queue: deque[av.VideoFrame] = deque()
    timestamps: list[int] = []
    for frame in chain(frames, [None]):  # None flushes the queue
        if frame is not None:
            queue.append(frame)
            if frame.pts is not None:
                heapq.heappush(timestamps, frame.pts)
        while len(queue) > (0 if frame is None else _MAX_B_FRAMES):
            if queue[0].pts is not None:
                queue[0].pts = heapq.heappop(timestamps)
            yield queue.popleft()


def _read_duration(stream: Any) -> float:
    """Return the declared duration of `stream` in seconds, excluding audio, or 0 if it is unknown."""
    container = stream.container
    if container.format.name == "avi" and stream.frames:  # its `duration` is measured, and hides truncation
        return float(stream.frames * stream.time_base)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    start = float((stream.start_time or 0) * stream.time_base)
    if len(parts := stream.metadata.get("DURATION", "").split(":")) == 3:  # Matroska's tag
        return 3600 * float(parts[0]) + 60 * float(parts[1]) + float(parts[2]) - start
    return (container.duration or 0) / 1e6 - start if len(container.streams) == 1 else 0


def _apply_display_matrix(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Apply the matrix that maps (x, y) to (ax + cy, bx + dy), rounded to a multiple of 90 degrees."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels)
