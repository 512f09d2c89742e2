"""Timestamps, keyframes, color matrices, frame sizes and bit depths of video streams."""

from fractions import Fraction

import av
import numpy as np
import pytest

from geco.data import IntensityMapping
from geco.data.decoding.video import Frame, VideoReader
from geco.errors import GeCoError
from geco.visualization.video import open_video_writer

GREEN = (40, 180, 60)
RED_AND_BLUE_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}


def write_video(path, frames, codec="libx264", pixel_format="yuv420p", aspect_ratio=None, **options):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, options)
        stream.cctx.height, stream.cctx.width = frames[0].height, frames[0].width
        stream.cctx.pix_fmt = pixel_format
        if aspect_ratio:
            stream.cctx.sample_aspect_ratio = aspect_ratio
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path


def make_moving_frames(count, size=(64, 96)):
    texture = np.random.default_rng(0).integers(0, 256, (size[0] // 8, size[1] // 8, 3), np.uint8)
    image = texture.repeat(8, 0).repeat(8, 1)
    return [av.VideoFrame.from_ndarray(np.roll(image, shift, 1)) for shift in range(count)]


def remux_video(source, target, packet_slice=slice(None)):
    with av.open(source) as reader, av.open(target, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for packet in [packet for packet in reader.demux() if packet.size][packet_slice]:
            packet.stream = stream
            writer.mux(packet)
    return target


def convert_to_yuv(color, matrix):
    """Limited-range Y, Cb and Cr, by the formulas of ITU-R BT.601 and BT.709."""
    red_weight, blue_weight = RED_AND_BLUE_WEIGHTS[matrix]
    red, green, blue = np.divide(color, 255)
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    chroma = (blue - luma) / (1 - blue_weight), (red - luma) / (1 - red_weight)
    return [round(16 + 219 * luma), *(round(128 + 112 * value) for value in chroma)]


@pytest.mark.parametrize(
    ("codec", "b_frame_count", "suffix"),
    [("libx264", 3, ".avi"), ("libx264", 16, ".avi"), ("libx264", 3, ".mp4"), ("mpeg4", 2, ".avi")],
)
def test_b_frames_keep_their_times(tmp_path, codec, b_frame_count, suffix):
    options = {"bf": str(b_frame_count), "b_strategy": "0"}
    path = write_video(tmp_path / "a.avi", make_moving_frames(40), codec, **options)
    video = VideoReader(
        path if suffix == ".avi" else remux_video(path, path.with_suffix(suffix)), IntensityMapping()
    )
    assert [frame.start for frame in video] == [Fraction(index, 25) for index in range(40)]
    video.require_complete()


@pytest.mark.parametrize(
    ("codec", "suffix", "b_frame_count"),
    [("libx264", ".mkv", 3), ("libx264", ".ts", 3), ("mpeg4", ".mkv", 0), ("mpeg2video", ".mkv", 2)],
)
def test_video_is_read_from_its_first_keyframe(tmp_path, caplog, codec, suffix, b_frame_count):
    options = {"g": "15", "bf": str(b_frame_count)} | ({"sc_threshold": "0"} if codec == "libx264" else {})
    source = write_video(tmp_path / f"source{suffix}", make_moving_frames(45), codec, **options)
    with av.open(source) as container:
        keyframe_index = [index for index, packet in enumerate(container.demux()) if packet.is_keyframe][1]
    video = VideoReader(remux_video(source, tmp_path / f"cut{suffix}", slice(5, None)), IntensityMapping())
    expected = [frame.pixels for frame in VideoReader(source, IntensityMapping())][15:]
    np.testing.assert_array_equal([frame.pixels for frame in video], expected)
    video.require_complete()
    assert f"cut{suffix} starts between keyframes, so its first {keyframe_index - 5} frames" in caplog.text


def test_truncation_is_detected_after_a_late_keyframe(tmp_path):
    source = write_video(tmp_path / "source.mkv", make_moving_frames(45), g="15", bf="0", sc_threshold="0")
    path = remux_video(source, tmp_path / "cut.mkv", slice(5, None))
    with av.open(path) as container:
        offset = [packet.pos for packet in container.demux()][35]
    path.write_bytes(path.read_bytes()[:offset])
    list(video := VideoReader(path, IntensityMapping()))
    with pytest.raises(GeCoError, match="ends after 25 of"):
        video.require_complete()


@pytest.mark.parametrize(
    ("size", "matrix", "tag"),
    [
        ((720, 1280), "bt709", "undef"),
        ((1280, 720), "bt709", "undef"),
        ((536, 1280), "bt709", "undef"),
        ((576, 720), "bt601", "undef"),
        ((720, 1280), "bt601", "smpte170m"),
    ],
)
def test_color_matrix_follows_the_tag_or_else_the_size(tmp_path, size, matrix, tag):
    planes = np.stack([np.full(size, value, np.uint8) for value in convert_to_yuv(GREEN, matrix)])
    frames = [av.VideoFrame.from_ndarray(planes, "yuv444p")]
    path = write_video(tmp_path / "a.mp4", frames, **{"x264-params": f"colormatrix={tag}"})
    (frame,) = VideoReader(path, IntensityMapping())
    np.testing.assert_allclose(frame.pixels[9, 9], GREEN, atol=3)


@pytest.mark.parametrize(("size", "matrix", "tag"), [((720, 1280), "bt709", 1), ((480, 640), "bt601", 6)])
def test_written_video_has_the_default_matrix_of_its_size_and_is_tagged(tmp_path, size, matrix, tag):
    with open_video_writer(tmp_path / "a.mp4", Fraction(25)) as append_frame:
        append_frame(Frame(np.full((*size, 3), GREEN, np.uint8), Fraction(0), Fraction(1, 25)))
    with av.open(tmp_path / "a.mp4") as container:
        (frame,) = container.decode(video=0)
    assert (frame.colorspace, frame.color_range, frame.color_primaries) == (tag, 1, 1)
    np.testing.assert_allclose(
        [bytes(plane)[0] for plane in frame.planes], convert_to_yuv(GREEN, matrix), atol=2
    )


def test_size_and_aspect_ratio_may_change_between_frames(tmp_path):
    parts = [
        write_video(tmp_path / f"{index}.ts", make_moving_frames(5, size), aspect_ratio=ratio).read_bytes()
        for index, (size, ratio) in enumerate([((48, 64), Fraction(3, 2)), ((96, 56), Fraction(1))])
    ]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    sizes = [frame.pixels.shape[:2] for frame in VideoReader(tmp_path / "a.ts", IntensityMapping())]
    assert sizes == [(48, 96)] * 5 + [(96, 56)] * 5


def test_written_frames_of_another_size_are_letterboxed(tmp_path):
    with open_video_writer(tmp_path / "a.mp4", Fraction(1)) as append_frame:
        for index, size in enumerate([(64, 128), (128, 64)]):
            append_frame(Frame(np.full((*size, 3), 255, np.uint8), Fraction(index), Fraction(1)))
    expected = np.zeros((64, 128), bool)
    expected[:, 48:80] = True
    _, frame = VideoReader(tmp_path / "a.mp4", IntensityMapping())
    np.testing.assert_array_equal(frame.pixels[..., 0] > 127, expected)


@pytest.mark.parametrize(
    ("mapping", "stride", "expected"),
    [
        (IntensityMapping(), 1, [900 >> 6] * 3),
        (IntensityMapping(), 2, [900 >> 6] * 2),
        (IntensityMapping((0, 1023)), 1, [900 >> 2] * 3),
        (IntensityMapping((0, 1023), bands=(3, 2, 1)), 1, [900 >> 2] * 3),
    ],
)
def test_16_bit_video_has_one_intensity_mapping(tmp_path, mapping, stride, expected):
    values = np.full((3, 16, 16), 900, np.uint16)
    values[:, 8:] = np.reshape([1000, 5000, 1100], (3, 1, 1))
    frames = [av.VideoFrame.from_ndarray(plane, "gray16le") for plane in values]
    path = write_video(tmp_path / "a.mkv", frames, "ffv1", "gray16le")
    assert [frame.pixels[0, 0, 0] for frame in VideoReader(path, mapping, stride)] == expected
