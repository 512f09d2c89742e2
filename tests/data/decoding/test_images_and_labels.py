"""Decoding of images and labels as sensors, phones and labeling tools save them."""

import io
import logging

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps

from annotation_builders import make_exif
from dataset_builders import (
    LABEL,
    make_palette_label,
    make_random_image,
    read_first_pair,
    save_image,
    write_dataset,
)
from geco import Segmenter, check, evaluate, predict
from geco.data import IntensityMapping, open_dataset, read_image, to_rgb, validate_dataset
from geco.errors import GeCoError
from run_builders import run_short_training

VALUE_CLASSES = "classes: [background, crack]"
RED, GREEN, BLACK = [255, 0, 0], [0, 255, 0], [0, 0, 0]
COLOR_CLASSES = f"classes: [{{name: background, color: {BLACK}}}, {{name: crack, color: {RED}}}]"


def write_tiff_dataset(root, directory, pixels, description=VALUE_CLASSES, **options):
    (write_dataset(root, description) / directory / "a.png").unlink()
    tifffile.imwrite(root / directory / "a.tif", pixels, **options)
    return root


def get_first_problem(root):
    """Return the first problem that `check` reports, after asserting that validation raises."""
    with pytest.raises(GeCoError):
        validate_dataset(open_dataset(root))
    return check(root)["problems"][0]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8, np.uint16, np.int32])
@pytest.mark.parametrize("photometric", ["miniswhite", "minisblack"])
def test_a_tiff_label_holds_its_stored_values(tmp_path, dtype, photometric):
    write_tiff_dataset(tmp_path, "labels", LABEL.astype(dtype), photometric=photometric)
    np.testing.assert_array_equal(read_first_pair(tmp_path)[1], LABEL)


@pytest.mark.parametrize("nodata_value", [-1, -9999])
def test_negative_values_can_be_ignored(tmp_path, nodata_value):
    label = np.where(np.eye(4, 6), nodata_value, LABEL.astype(np.int16))
    assert str(nodata_value) in get_first_problem(write_tiff_dataset(tmp_path, "labels", label))
    (tmp_path / "dataset.yaml").write_text(f"{VALUE_CLASSES}\nignore: [{nodata_value}]")
    np.testing.assert_array_equal(read_first_pair(tmp_path)[1], np.where(np.eye(4, 6), 255, LABEL))


@pytest.mark.parametrize(("planes", "phrase"), [(None, "2 pages"), ("separate", "2 bands")])
def test_a_layer_per_class_is_rejected(tmp_path, planes, phrase):
    write_tiff_dataset(
        tmp_path, "labels", np.stack([1 - LABEL, LABEL]), photometric="minisblack", planarconfig=planes
    )
    assert phrase in get_first_problem(tmp_path)


def test_overviews_do_not_count_as_pages(tmp_path):
    with tifffile.TiffWriter(write_tiff_dataset(tmp_path, "labels", LABEL) / "labels/a.tif") as tiff:
        tiff.write(LABEL)
        tiff.write(LABEL[::2, ::2], subfiletype=1)
    np.testing.assert_array_equal(read_first_pair(tmp_path)[1], LABEL)


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2], [2, 0, 1]])
def test_a_palette_is_read_as_the_same_label_in_rgb(tmp_path, order):
    """Black is not declared."""
    colors, label = np.array([RED, GREEN, BLACK]), np.array([[0, 1, 2, 2]])
    classes = (
        f"classes: [{{name: a, color: {RED}}}, {{name: b, color: {GREEN}}}, {{name: c, color: [9, 9, 0]}}]"
    )
    write_dataset(tmp_path, classes, make_palette_label(np.argsort(order)[label], colors[order]))
    assert "colors that no class has: [0, 0, 0]" in get_first_problem(tmp_path)
    (tmp_path / "dataset.yaml").write_text(f"{classes}\nignore: [{BLACK}]")
    assert read_first_pair(tmp_path)[1].tolist() == [[0, 1, 255, 255]]


def test_per_file_palettes_require_declared_colors(tmp_path):
    write_dataset(tmp_path, "classes: [background, cat, dog]", names="ab")
    for name, color in zip("ab", [RED, GREEN], strict=True):
        save_image(tmp_path / f"labels/{name}.png", make_palette_label(1 - LABEL, [color, BLACK]))
    assert "palette of its own" in get_first_problem(tmp_path)
    (tmp_path / "dataset.yaml").write_text(
        COLOR_CLASSES.replace("crack", "cat")[:-1] + f", {{name: dog, color: {GREEN}}}]"
    )
    assert check(tmp_path)["pixels"] == {"background": 2 * (LABEL == 0).sum(), "cat": 11, "dog": 11}


def test_full_palettes_may_differ_between_files(tmp_path):
    write_dataset(tmp_path, label=make_palette_label(LABEL), names="ab")
    save_image(tmp_path / "labels/b.png", make_palette_label(LABEL, make_random_image(16, 16, seed=2)))
    assert not check(tmp_path)["problems"]


def test_masks_of_255_among_masks_of_1_are_reported(tmp_path):
    save_image(write_dataset(tmp_path, VALUE_CLASSES, LABEL * 255, names="abc") / "labels/a.png", LABEL)
    assert "{name: crack, value: [1, 255]}" in get_first_problem(tmp_path)
    (tmp_path / "dataset.yaml").write_text("classes: [background, {name: crack, value: [1, 255]}]")
    assert check(tmp_path)["pixels"]["crack"] == 3 * LABEL.sum()
    (tmp_path / "dataset.yaml").write_text(f"{VALUE_CLASSES}\nignore: [255]")
    assert not check(tmp_path)["problems"]


def test_train_ids_declared_as_label_ids_are_reported(tmp_path):
    write_dataset(tmp_path, "classes: cityscapes_label_ids", np.uint8([[0, 1, 7, 8, 13, 255]]))
    assert "`classes: cityscapes`" in get_first_problem(tmp_path)
    save_image(tmp_path / "labels/a.png", np.uint8([[0, 1, 7, 8, 13, 26]]))
    assert not check(tmp_path)["problems"]


@pytest.mark.parametrize(
    ("description", "mode", "erased_index"),
    [
        (COLOR_CLASSES, "RGBA", 0),
        (VALUE_CLASSES, "LA", 0),
        (COLOR_CLASSES.replace("background", "wall"), "RGBA", 255),
    ],
)
def test_transparent_pixels_do_not_keep_their_class(tmp_path, description, mode, erased_index):
    """Never painted, painted, erased, and painted at half opacity."""
    color = RED if mode == "RGBA" else [1]
    pixels = np.uint8([[[0] * len(mode), [*color, 255], [*color, 0], [*color, 128]]])
    assert read_first_pair(write_dataset(tmp_path, description, pixels))[1].tolist() == [
        [0, 1, erased_index, 1]
    ]


@pytest.mark.parametrize("orientation", [2, 3, 4, 6])
def test_an_ambiguous_orientation_is_reported_until_it_is_declared(tmp_path, orientation, caplog):
    stored = np.kron(LABEL[:, :4], np.ones((8, 8), np.uint8))
    write_dataset(tmp_path, label=stored)
    save_image(tmp_path / "images/a.png", stored * 255, exif=make_exif(orientation))
    validate_dataset(open_dataset(tmp_path))
    assert "images/a.png" in caplog.text and "orientation: stored" in check(tmp_path)["notes"][0]
    (tmp_path / "dataset.yaml").write_text(f"{VALUE_CLASSES}\norientation: stored")
    image, label = read_first_pair(tmp_path)
    np.testing.assert_array_equal(image[..., 0], label * 255)
    assert "notes" not in check(tmp_path)


def test_masks_in_stored_orientation_are_rotated_with_the_image(tmp_path):
    save_image(
        write_dataset(tmp_path, f"{VALUE_CLASSES}\norientation: stored") / "images/a.png",
        make_random_image(),
        exif=make_exif(6),
    )
    assert not check(tmp_path)["problems"]
    np.testing.assert_array_equal(read_first_pair(tmp_path)[1], np.rot90(LABEL, -1))


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *(("RGB", name) for name in ("raw", "tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg")),
        *(("1", name) for name in ("raw", "group3", "group4", "tiff_ccitt")),
        *((name, "tiff_lzw") for name in ("L", "LA", "P", "RGBA", "CMYK", "YCbCr", "LAB")),
        *((name, "jpeg") for name in ("L", "CMYK", "YCbCr")),
    ],
)
def test_tiff_decoding_matches_pillow(tmp_path, mode, compression):
    image = Image.fromarray(make_random_image(4, 6)).resize((48, 32), Image.Resampling.BICUBIC).convert(mode)
    path = save_image(tmp_path / "a.tif", image, compression=compression)
    np.testing.assert_allclose(read_image(path), np.asarray(Image.open(path).convert("RGB"), int), atol=2)


@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize(
    "options", [{}, {"tile": (16, 16), "compression": "lzw", "bigtiff": True, "byteorder": ">"}]
)
def test_three_bands_are_rgb_in_any_planar_configuration(tmp_path, photometric, planes, options):
    wide_pixels = make_random_image(20, 24).astype(np.uint16) * 257
    wide_pixels = wide_pixels if planes == "contig" else wide_pixels.transpose(2, 0, 1)
    tifffile.imwrite(tmp_path / "a.tif", wide_pixels, photometric=photometric, planarconfig=planes, **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), make_random_image(20, 24))


@pytest.mark.parametrize("planes", ["contig", "separate", None])
def test_extra_bands_are_reported_and_can_be_selected(tmp_path, planes):
    bands = np.dstack([make_random_image(20, 24)[..., ::-1], make_random_image(20, 24, seed=1)[..., :2]])
    stored = bands.transpose(2, 0, 1) if planes == "separate" else bands
    write_tiff_dataset(tmp_path, "images", stored, photometric="minisblack", planarconfig=planes)
    save_image(tmp_path / "labels/a.png", bands[..., 0] % 2)
    assert "has 5 bands" in check(tmp_path)["problems"][0]
    (tmp_path / "dataset.yaml").write_text(f"{VALUE_CLASSES}\nbands: [3, 2, 1]")
    np.testing.assert_array_equal(read_first_pair(tmp_path)[0], make_random_image(20, 24))


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14])
@pytest.mark.parametrize("name", ["gray.png", "color.png", "color.tif"])
def test_the_bit_depth_of_a_16_bit_file_is_inferred(tmp_path, bit_depth, name, caplog):
    expected = make_random_image(16, 16)[..., [0, 0, 0]] if "gray" in name else make_random_image(16, 16)
    wide_pixels = expected.astype(np.uint16) << (bit_depth - 8)
    cv2.imwrite(str(tmp_path / name), wide_pixels[..., 0] if "gray" in name else wide_pixels[..., ::-1])
    np.testing.assert_array_equal(read_image(tmp_path / name), expected)
    assert f"as {bit_depth}-bit" in caplog.text


def test_the_full_range_gives_the_top_eight_bits(tmp_path):
    values = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    np.testing.assert_array_equal(
        read_image(save_image(tmp_path / "a.png", values), IntensityMapping((0, 65535)))[..., 0], values >> 8
    )


def test_floating_point_images_use_the_declared_range(tmp_path):
    write_tiff_dataset(
        tmp_path, "images", np.float32(20 + 10 * LABEL), f"{VALUE_CLASSES}\nrange: [19.5, 30.5]"
    )
    assert np.unique(read_first_pair(tmp_path)[0]).tolist() == [11, 244]


def write_thermal_dataset(root, cold_value=7700, hot_value=7900):
    label = np.zeros((64, 64), np.uint8)
    label[20:40, 20:40] = 1
    write_dataset(root, "classes: [cold, hot]", label, names="ab")
    for name in "ab":
        image = np.where(label, hot_value, cold_value).astype(np.uint16)
        image[0, :2], image[9, 9] = (0, 65535), 16383  # dead pixels
        save_image(root / f"images/{name}.png", image)
    return root


def test_the_checkpoint_stores_one_range_for_narrow_band_images(tmp_path, monkeypatch):
    checkpoint = run_short_training(
        str(write_thermal_dataset(tmp_path / "train")), tmp_path / "run", SOLVER__MAX_ITER=1
    )
    low, high = checkpoint.config["INPUT"]["RANGE"]
    assert 7650 < low <= 7700 and 7900 <= high < 7950

    model_inputs, predict_maps = [], Segmenter.predict_maps
    monkeypatch.setattr(
        Segmenter,
        "predict_maps",
        lambda self, image, *args, **kwargs: (
            model_inputs.append(image) or predict_maps(self, image, *args, **kwargs)
        ),
    )
    test_root = write_thermal_dataset(tmp_path / "test", hot_value=7800)
    evaluate(checkpoint.path, test_root)
    predict(checkpoint.path, test_root / "images", tmp_path / "out")
    Segmenter.load(checkpoint.path)(Image.open(test_root / "images/a.png"))
    assert [image[30, 30, 0] for image in model_inputs] == [128] * 5
    (test_root / "dataset.yaml").write_text("classes: [cold, hot]\nrange: [7700, 8100]")
    evaluate(checkpoint.path, test_root)
    assert model_inputs[-1][30, 30, 0] == 64


def test_an_image_with_low_contrast_is_reported(tmp_path, caplog):
    read_image(save_image(tmp_path / "a.png", 7700 + 200 * LABEL.astype(np.uint16)))
    assert "a.png is nearly flat" in caplog.text


def test_phone_formats_are_read_and_skipped_files_are_reported(micro_checkpoint, tmp_path, caplog):
    image = Image.new("RGB", (64, 48), (200, 90, 30))
    image.paste((0, 0, 200), (0, 0, 32, 24))
    pillow_heif.register_heif_opener()
    for name in ("a.jpg", "b.HEIC", "c.avif"):
        path = save_image(tmp_path / "in" / name, image, exif=make_exif(6).tobytes())
        np.testing.assert_allclose(read_image(path)[8::40, 8::30], np.rot90(image, -1)[8::40, 8::30], atol=8)
    for name in ("d.dng", "e", ".f.jpg", "._a.jpg", "notes.txt"):
        (tmp_path / "in" / name).touch()
    predict(micro_checkpoint, tmp_path / "in", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out/labels").iterdir()) == ["a.png", "b.png", "c.png"]
    warning_text = "\n".join(record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert all(f"in/{name}" in warning_text for name in ("d.dng", "e", ".f.jpg"))
    assert "._a" not in warning_text and "notes" not in warning_text


def test_a_dataset_reports_skipped_files(tmp_path):
    (write_dataset(tmp_path) / "images/b.jp2").touch()
    assert "images/b.jp2" in check(tmp_path)["notes"][0]


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize("length", range(6, 30, 2))
def test_an_image_with_truncated_exif_data_is_read(tmp_path, length):
    path = save_image(
        tmp_path / "a.jpg", make_random_image(16, 16), exif=make_exif(1).tobytes()[:length], dpi=(72, 72)
    )
    np.testing.assert_array_equal(read_image(path), Image.open(path))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_rotated_tiff_is_upright_as_a_pillow_image(tmp_path, is_loaded):
    path = save_image(tmp_path / "a.tif", make_random_image(20, 30)[..., 0], exif=make_exif(6))
    image = Image.open(path)
    if is_loaded:
        image.load()
    np.testing.assert_array_equal(to_rgb(image)[..., 0], np.rot90(make_random_image(20, 30)[..., 0], -1))


def test_a_modified_pillow_image_is_not_read_again_from_its_file(tmp_path):
    for source in (
        save_image(tmp_path / "a.tif", make_random_image()[..., 0]),
        io.BytesIO(save_image(tmp_path / "a.png", make_random_image()).read_bytes()),
    ):
        image = Image.open(source)
        image.paste(ImageOps.invert(image))
        np.testing.assert_array_equal(to_rgb(image)[..., 0], 255 - make_random_image()[..., 0])


def test_downscaling_averages_thin_lines(micro_checkpoint):
    segmenter, wall = Segmenter.load(micro_checkpoint), np.full((512, 512, 3), 200, np.uint8)
    cracked = wall.copy()
    cracked[:, ::8] = 0
    assert not np.array_equal(segmenter(cracked).anomaly, segmenter(wall).anomaly)
    np.testing.assert_array_equal(segmenter(cracked).anomaly, segmenter(wall - 25).anomaly)


@pytest.mark.parametrize("hot_value", [65535, 40000])
def test_a_hot_pixel_does_not_change_the_bit_depth(tmp_path, hot_value):
    gray = make_random_image(32, 32)[..., 0]
    wide_pixels = gray.astype(np.uint16) << 4
    wide_pixels[5, 5], gray[5, 5] = hot_value, 255
    np.testing.assert_array_equal(read_image(save_image(tmp_path / "a.png", wide_pixels))[..., 0], gray)


def test_a_16_bit_color_ppm_keeps_its_contrast(tmp_path):
    cv2.imwrite(str(tmp_path / "a.ppm"), make_random_image(16, 16)[..., ::-1].astype(np.uint16) << 4)
    np.testing.assert_array_equal(read_image(tmp_path / "a.ppm"), make_random_image(16, 16))


def test_premultiplied_alpha_does_not_darken_a_tiff(tmp_path):
    pixels = np.dstack([make_random_image() // 2, np.full((4, 6), 128, np.uint8)])
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    np.testing.assert_allclose(read_image(tmp_path / "a.tif"), make_random_image(), atol=3)


def test_a_thumbnail_may_come_first(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(make_random_image()[::2, ::2], subfiletype=1, photometric="rgb")
        tiff.write(make_random_image(), photometric="rgb")
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), make_random_image())


def test_transparent_palette_entries_are_background(tmp_path):
    write_dataset(tmp_path, COLOR_CLASSES, np.uint8([[0, 1, 2]]))
    save_image(tmp_path / "labels/a.png", make_palette_label([[0, 1, 2]], [BLACK, RED, RED]), transparency=2)
    assert read_first_pair(tmp_path)[1].tolist() == [[0, 1, 0]]


def test_a_config_range_that_contradicts_the_dataset_is_rejected(tmp_path):
    write_dataset(tmp_path / "data", f"{VALUE_CLASSES}\nrange: [0, 1000]")
    with pytest.raises(GeCoError, match=r"INPUT.RANGE is \[0.0, 500.0\], but"):
        run_short_training(str(tmp_path / "data"), tmp_path / "run", INPUT__RANGE=[0, 500])
