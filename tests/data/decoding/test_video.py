"""Decoding of cut, corrupt, rotated and variable-rate videos."""

from fractions import Fraction

import av
import numpy as np
import pytest

from geco import predict
from geco.data import IntensityMapping
from geco.data.decoding.video import VideoReader
from geco.errors import GeCoError

RED, BLUE = (200, 30, 30), (40, 60, 200)


def make_image(shift=0):
    """Return a blue image with a red upper left quarter, and a gradient that is rolled by `shift`."""
    pixels = np.full((32, 64, 3), BLUE, np.uint8)
    pixels[:16, :32] = RED
    pixels[-4:] = np.roll(np.arange(64) * 4, shift)[:, None]
    return pixels


def write_video(
    path, milliseconds=range(0, 300, 100), configure_stream=lambda stream: None, colorspace=None, **options
):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, {"crf": "10", "bf": "0", **options})
        stream.cctx.height, stream.cctx.width, stream.cctx.time_base = 32, 64, Fraction(1, 1000)
        configure_stream(stream)
        for index, start in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(make_image(index), "rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace=colorspace)
            frame.pts, frame.time_base = start, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def remux_video(source, target, modify_packet):
    with av.open(source) as reader, av.open(target, "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for index, packet in enumerate(packet for packet in reader.demux() if packet.size):
            modify_packet(index, packet)
            packet.stream = stream
            writer.mux(packet)
    return target


def read_frame_times(path):
    with av.open(path) as container:
        return [frame.time for frame in container.decode(video=0)]


def read_first_frame(path):
    return next(iter(VideoReader(path, IntensityMapping()))).pixels


def test_a_video_trimmed_without_reencoding_is_complete(micro_checkpoint, tmp_path):
    def shift_timestamps(_, packet):
        packet.pts = packet.dts = packet.pts - int(2.5 / packet.time_base)

    cut = remux_video(
        write_video(tmp_path / "long.mp4", range(0, 4000, 100)), tmp_path / "cut.mp4", shift_timestamps
    )
    predict(micro_checkpoint, cut, tmp_path / "out")
    assert len(list((tmp_path / "out/labels/cut").iterdir())) == 15


def test_a_variable_frame_rate_keeps_its_timestamps(micro_checkpoint, tmp_path):
    milliseconds = [0, 33, 66, 100, 700, 1900, 2600]
    predict(micro_checkpoint, write_video(tmp_path / "a.mkv", milliseconds), tmp_path / "out")
    assert read_frame_times(tmp_path / "out/overlays/a.mp4") == pytest.approx(
        np.divide(milliseconds, 1000), abs=1e-3
    )


def test_a_corrupt_packet_drops_one_frame_and_is_reported(micro_checkpoint, tmp_path):
    def corrupt_packet(index, packet):
        if index == 7:
            packet.update(bytes(packet.size))

    path = remux_video(
        write_video(tmp_path / "intact.mp4", range(0, 2000, 100)), tmp_path / "a.mp4", corrupt_packet
    )
    with pytest.raises(GeCoError, match=r"a\.mp4 is damaged: 1 of its frames"):
        predict(micro_checkpoint, path, tmp_path / "out")
    assert read_frame_times(tmp_path / "out/overlays/a.mp4") == pytest.approx(
        [index / 10 for index in range(20) if index != 7]
    )


def test_packets_lost_from_a_transport_stream_are_reported_but_a_join_is_not(tmp_path):
    path, noise = tmp_path / "a.ts", np.random.default_rng(0).integers(0, 256, (10, 128, 160, 3), np.uint8)
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg2video", 25)
        stream.cctx.height, stream.cctx.width = 128, 160
        for frame in [*map(av.VideoFrame.from_ndarray, noise), None]:
            container.mux(stream.encode(frame))
    content, packet_size = path.read_bytes(), 188

    path.write_bytes(content * 2)
    joined = VideoReader(path, IntensityMapping())
    assert len(list(joined)) == 20
    joined.require_complete()

    path.write_bytes(content[: 10 * packet_size] + content[15 * packet_size :])
    corrupted = VideoReader(path, IntensityMapping())
    assert len(list(corrupted)) == 10
    with pytest.raises(GeCoError, match="is damaged: 1 of its frames"):
        corrupted.require_complete()


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_the_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    path = write_video(
        tmp_path / "a.mp4",
        configure_stream=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored),
    )
    expected = np.rot90(make_image(), degrees // 90)  # FFmpeg counts counterclockwise, and mirrors afterwards
    assert (
        np.abs(read_first_frame(path).astype(int) - (expected[:, ::-1] if is_mirrored else expected)).mean()
        < 6
    )


def test_the_sample_aspect_ratio_is_applied(tmp_path):
    def set_aspect_ratio(stream):
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)

    assert read_first_frame(write_video(tmp_path / "a.mp4", configure_stream=set_aspect_ratio)).shape == (
        32,
        96,
        3,
    )


def test_the_tagged_color_matrix_is_applied(tmp_path):
    path = write_video(tmp_path / "a.mp4", colorspace="ITU709", **{"x264-params": "colormatrix=bt709"})
    np.testing.assert_allclose(read_first_frame(path)[4, 4], RED, atol=4)


def test_hdr_video_is_reported(tmp_path, caplog):
    read_first_frame(
        write_video(tmp_path / "a.mov", **{"x264-params": "transfer=arib-std-b67:colorprim=bt2020"})
    )
    assert "a.mov is HDR" in caplog.text


def test_a_playlist_is_rejected(tmp_path):
    write_video(tmp_path / "other.mp4")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(GeCoError, match="not a video"):
        read_first_frame(tmp_path / "a.mp4")


def test_a_truncated_file_is_reported(tmp_path):
    path = write_video(tmp_path / "a.mkv", range(0, 20_000, 100))
    with av.open(path) as container:
        cut = [packet.pos for packet in container.demux()][190]
    path.write_bytes(path.read_bytes()[:cut])
    video = VideoReader(path, IntensityMapping())
    assert len(list(video)) == 190
    with pytest.raises(GeCoError, match="ends after 190 of its 200 frames"):
        video.require_complete()
