"""Pixels that an image marks as holding no data."""

import base64
import json

import numpy as np
import pytest
import tifffile

from annotation_builders import make_exif
from dataset_builders import make_palette_label, make_random_image, save_image, write_dataset
from geco import check
from geco.data import open_dataset

SIZE = (8, 12)
LABEL = np.indices(SIZE).sum(0).astype(np.uint8) % 2
NODATA = np.arange(96).reshape(SIZE) < 30  # symmetric under no rotation or flip
EXPECTED = np.where(NODATA, 255, LABEL)
PIXELS = make_random_image(*SIZE).clip(1, 254)
RGBA = np.dstack([PIXELS, np.where(NODATA, 0, PIXELS[..., 0])])  # partial opacity is data
CLASSES = "classes: [ground, crack]"


def write_tiff_dataset(root, pixels, nodata_value=None, settings="", **options):
    (write_dataset(root, f"{CLASSES}\n{settings}", LABEL) / "images/a.png").unlink()
    tags = [] if nodata_value is None else [(42113, "s", 0, nodata_value)]
    tifffile.imwrite(root / "images/a.tif", pixels, photometric="rgb", extratags=tags, **options)
    return root


def assert_label_equal(root, expected):
    dataset = open_dataset(root)
    np.testing.assert_array_equal(dataset.read(dataset.records[0])[1], expected)
    np.testing.assert_array_equal(dataset.read_label(dataset.records[0]), expected)
    assert check(root)["ignored"] == (expected == 255).sum()


@pytest.mark.parametrize(
    ("dtype", "fill_value", "tag"),
    [
        (np.uint8, 0, "0"),
        (np.uint16, 65535, "65535"),
        (np.int16, -9999, "-9999"),
        (np.float32, np.finfo(np.float32).min, "-3.40282346638529e+38"),
        (np.float32, np.nan, "nan"),
        (np.float32, np.nan, None),
    ],
)
def test_the_nodata_value_is_ignored(tmp_path, dtype, fill_value, tag):
    pixels = PIXELS.astype(dtype)
    pixels[NODATA] = fill_value
    assert_label_equal(write_tiff_dataset(tmp_path, pixels, tag, "range: [0, 255]"), EXPECTED)


def test_the_nodata_value_in_only_some_bands_is_data(tmp_path):
    assert_label_equal(write_tiff_dataset(tmp_path, PIXELS * np.uint8([1, 0, 0]), "0"), LABEL)


def test_a_tiff_mask_page_marks_nodata(tmp_path):
    write_tiff_dataset(tmp_path, PIXELS)
    tifffile.imwrite(tmp_path / "images/a.tif", ~NODATA, photometric="mask", subfiletype=4, append=True)
    assert_label_equal(tmp_path, EXPECTED)


@pytest.mark.parametrize(("settings", "expected"), [("", EXPECTED), ("bands: [4, 1, 2]", LABEL)])
def test_a_fourth_band_is_alpha_unless_it_is_selected(tmp_path, settings, expected):
    assert_label_equal(write_tiff_dataset(tmp_path, RGBA, settings=settings), expected)


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (RGBA, {}, EXPECTED),
        (RGBA[..., 2:], {}, EXPECTED),
        (make_palette_label(RGBA[..., 3]), {"transparency": 0}, EXPECTED),
        (PIXELS * ~NODATA[..., None], {"transparency": (0, 0, 0)}, EXPECTED),
        (RGBA | np.uint8([0, 0, 0, 255]), {}, LABEL),
        (RGBA & np.uint8([255, 255, 255, 0]), {}, LABEL),
        (np.zeros_like(RGBA), {}, np.full(SIZE, 255)),
    ],
    ids=["RGBA", "LA", "palette", "color key", "opaque", "unused alpha", "empty tile"],
)
def test_transparent_png_pixels_are_ignored(tmp_path, image, options, expected):
    save_image(write_dataset(tmp_path, CLASSES, LABEL) / "images/a.png", image, **options)
    assert_label_equal(tmp_path, expected)


def test_the_mask_follows_the_exif_orientation(tmp_path):
    exif = make_exif(6)
    save_image(
        write_dataset(tmp_path, f"{CLASSES}\norientation: stored", LABEL) / "images/a.png", RGBA, exif=exif
    )
    assert_label_equal(tmp_path, np.rot90(EXPECTED, -1))


@pytest.mark.parametrize("is_embedded", [False, True])
def test_nodata_is_ignored_in_annotation_exports(tmp_path, is_embedded):
    path = save_image(tmp_path / "a.png", RGBA)
    shape = {"label": "crack", "shape_type": "rectangle", "points": [[0, 0], [5, 7]]}
    document = {"imagePath": path.name, "imageHeight": 8, "imageWidth": 12, "shapes": [shape]}
    if is_embedded:
        document["imageData"] = base64.b64encode(path.read_bytes()).decode()
        path.unlink()
    (tmp_path / "a.json").write_text(json.dumps(document))
    dataset = open_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.read(dataset.records[0])[1] == 255, NODATA)


def test_the_nodata_value_is_excluded_from_the_intensity_range(tmp_path):
    pixels = np.where(NODATA[..., None], 30_000, PIXELS.astype(np.uint16) * 4)
    assert open_dataset(write_tiff_dataset(tmp_path, pixels, "30000")).intensity_mapping.range == (0, 1023)
