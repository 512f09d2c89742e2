"""Labels whose samples have fewer than 256 levels, or a PNM maxval."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL.PngImagePlugin import putchunk

from dataset_builders import LABEL, read_first_pair, save_image, write_dataset
from geco import check

BLACK, RED, WHITE = [0, 0, 0], [255, 0, 0], [255, 255, 255]


def describe_colors(*colors):
    return f"classes: {[{'name': f'class {index}', 'color': color} for index, color in enumerate(colors)]}"


def prepare_label_path(root, description, suffix):
    (write_dataset(root, description) / "labels/a.png").unlink()
    return root / f"labels/a{suffix}"


def write_pnm_dataset(root, description, magic, max_value, samples):
    if magic in ("P2", "P3"):
        body = " ".join(map(str, samples.ravel())).encode() + b"\n"
    else:
        body = samples.astype(">u2" if max_value > 255 else "u1").tobytes()
    prepare_label_path(root, description, ".pnm").write_bytes(f"{magic}\n6 4\n{max_value}\n".encode() + body)
    return root


@pytest.mark.parametrize("magic", ["P2", "P3", "P5", "P6"])
@pytest.mark.parametrize("max_value", [2, 19, 254, 255, 256, 1000, 65535])
def test_a_pnm_label_holds_its_stored_values(tmp_path, magic, max_value):
    expected = LABEL + np.eye(4, 6, dtype=np.uint8) * LABEL + np.eye(4, 6, 3, dtype=np.uint8)
    samples = np.array([0, 1, max_value])[expected]
    samples = np.dstack([samples] * 3) if magic in ("P3", "P6") else samples
    description = f"classes: [ground, crack, {{name: hole, value: {max_value}}}]"
    write_pnm_dataset(tmp_path, description, magic, max_value, samples)
    np.testing.assert_array_equal(read_first_pair(tmp_path)[1], expected)


@pytest.mark.parametrize(("max_value", "color"), [(1, RED), (15, RED), (1023, RED), (15, [15, 0, 0])])
def test_ppm_colors_match_at_either_scale(tmp_path, max_value, color):
    samples = LABEL[..., None] * np.array([max_value, 0, 0])
    write_pnm_dataset(tmp_path, describe_colors(BLACK, color), "P6", max_value, samples)
    np.testing.assert_array_equal(read_first_pair(tmp_path)[1], LABEL)


def test_a_pgm_maxval_of_one_matches_a_declared_255(tmp_path):
    write_pnm_dataset(tmp_path, "classes: [ground, {name: crack, value: 255}]", "P5", 1, LABEL)
    np.testing.assert_array_equal(read_first_pair(tmp_path)[1], LABEL)


@pytest.mark.parametrize("bit_depth", [2, 4])
def test_a_low_bit_depth_gray_png_holds_its_stored_values(tmp_path, bit_depth):
    rows = np.packbits(np.unpackbits(LABEL[..., None], -1)[..., -bit_depth:].reshape(4, -1), -1)
    header = struct.pack(">IIB4x", 6, 4, bit_depth)
    with prepare_label_path(tmp_path, "classes: [ground, crack]", ".png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        putchunk(file, b"IHDR", header)
        putchunk(file, b"IDAT", zlib.compress(np.pad(rows, [(0, 0), (1, 0)]).tobytes()))
        putchunk(file, b"IEND")
    np.testing.assert_array_equal(read_first_pair(tmp_path)[1], LABEL)


@pytest.mark.parametrize("suffix", [".png", ".pbm", ".bmp", ".tif"])
@pytest.mark.parametrize("colors", [(BLACK, RED, WHITE), (WHITE, RED, BLACK), (RED, BLACK, WHITE)])
def test_a_one_bit_label_is_read_by_the_declared_colors(tmp_path, suffix, colors):
    path = prepare_label_path(tmp_path, describe_colors(*colors), suffix)
    if suffix == ".tif":
        tifffile.imwrite(path, LABEL == 0, photometric="miniswhite")
    else:
        save_image(path, LABEL == 1)
    expected = np.where(LABEL, colors.index(WHITE), colors.index(BLACK))
    np.testing.assert_array_equal(read_first_pair(tmp_path)[1], expected)


def test_one_bit_white_is_class_one_if_no_class_is_white(tmp_path):
    write_dataset(tmp_path, describe_colors(BLACK, RED), LABEL == 1)
    np.testing.assert_array_equal(read_first_pair(tmp_path)[1], LABEL)


def test_the_remedy_for_a_gray_mask_names_the_white_class(tmp_path):
    write_dataset(tmp_path, describe_colors(BLACK, RED, WHITE), LABEL * 255)
    assert "{name: class 2, value: 255}" in check(tmp_path)["problems"][0]
