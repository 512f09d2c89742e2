"""Reading and validating directories of images and masks."""

import pickle
import struct
import unicodedata
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from dataset_builders import (
    LABEL,
    make_palette_label,
    make_random_image,
    read_first_pair,
    save_image,
    write_dataset,
)
from geco.commands.check import check_dataset
from geco.data import (
    merge_classes,
    open_dataset,
    read_image,
    remap_classes,
    to_rgb,
    validate_dataset,
    validate_for_training,
)
from geco.errors import GeCoError

PLAIN = "classes: [ground, crack]"
COLORED = "classes: [{name: ground, color: [10, 20, 30]}, {name: crack, color: [30, 20, 10]}]"
WHITE = "classes: [ground, {name: crack, value: 255}]"
COLORS = np.array([[10, 20, 30], [30, 20, 10]], np.uint8)


def assert_rejected(root, *phrases):
    """Training stops before its first step, and `check` reports the same cause."""
    with pytest.raises(GeCoError) as error_info:
        validate_for_training([open_dataset(root)])
    report = check_dataset(root)
    assert not report.is_usable
    for phrase in phrases:
        assert phrase in str(error_info.value)
        assert phrase in "\n".join(report.problems)


def make_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


ENCODINGS = {
    "gray": (PLAIN, LABEL),
    "gray with alpha": (PLAIN, Image.fromarray(LABEL).convert("LA")),
    "gray where colors are declared": (COLORED, LABEL),
    "palette": (PLAIN, make_palette_label(LABEL)),
    "palette of the declared colors": (COLORED, make_palette_label(LABEL, COLORS)),
    "palette of black and white": (PLAIN, make_palette_label(LABEL, [[0] * 3, [255] * 3])),
    "palette of the declared colors in another order": (
        COLORED,
        make_palette_label(1 - LABEL, COLORS[::-1]),
    ),
    "palette of black and white where white is 255": (WHITE, make_palette_label(LABEL, [[0] * 3, [255] * 3])),
    "1-bit": (PLAIN, LABEL.astype(bool)),
    "1-bit where white is 255": (WHITE, LABEL.astype(bool)),
    "0 and 255": (WHITE, LABEL * 255),
    "16-bit": (PLAIN, LABEL.astype(np.uint16)),
    "16-bit past 255": ("classes: [ground, {name: crack, value: 7000}]", LABEL.astype(np.uint16) * 7000),
    "RGB": (COLORED, COLORS[LABEL]),
    "RGBA": (COLORED, Image.fromarray(COLORS[LABEL]).convert("RGBA")),
    "three equal channels": (PLAIN, np.dstack([LABEL] * 3)),
}


@pytest.mark.parametrize(("description", "label"), ENCODINGS.values(), ids=ENCODINGS)
def test_every_encoding_of_a_label_gives_the_same_classes(tmp_path, description, label):
    _, read = read_first_pair(write_dataset(tmp_path, description, label))
    assert read.dtype == np.uint8
    np.testing.assert_array_equal(read, LABEL)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    ("description", "pixels"), [(PLAIN, np.dstack([LABEL] * 3)), (COLORED, COLORS[LABEL].astype(int) * 257)]
)
def test_labels_with_three_16_bit_channels(tmp_path, description, pixels, suffix):
    write_dataset(tmp_path, description)
    (tmp_path / "labels/a.png").unlink()
    cv2.imwrite(str(tmp_path / f"labels/a.{suffix}"), pixels.astype(np.uint16)[..., ::-1])
    np.testing.assert_array_equal(read_first_pair(tmp_path)[1], LABEL)


def test_a_palette_of_grays_that_contradicts_its_values_is_ambiguous(tmp_path):
    assert_rejected(
        write_dataset(tmp_path, PLAIN, make_palette_label(LABEL, [[1] * 3, [0] * 3])), "a.png", "ambiguous"
    )


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("IMG 1.JPG", "RGB"),
        ("v1.2.final.jpeg", "L"),
        ("print.jpg", "CMYK"),
        ("café.png", "RGBA"),
        ("a.png", "P"),
        ("a.webp", "RGB"),
        ("a.bmp", "RGB"),
        ("a.tif", "CMYK"),
    ],
)
def test_images_in_every_format(tmp_path, name, mode):
    write_dataset(tmp_path, names=())
    color = (102, 102, 102) if mode == "L" else (204, 102, 51)
    save_image(tmp_path / "images" / name, Image.new("RGB", (6, 4), color).convert(mode))
    stem = name.rpartition(".")[0]
    save_image(tmp_path / "labels" / unicodedata.normalize("NFD", f"{stem}.png"), LABEL)  # as macOS spells it
    dataset = open_dataset(tmp_path)
    validate_for_training([dataset])
    assert [record.name for record in dataset.records] == [stem]
    image, _ = dataset.read(dataset.records[0])
    assert image.dtype == np.uint8 and image.flags.writeable
    np.testing.assert_allclose(image, np.full((4, 6, 3), color), atol=3)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("gray", [False, True])
def test_16_bit_images_are_scaled(tmp_path, suffix, gray):
    expected = make_random_image()[..., [0, 0, 0]] if gray else make_random_image()
    pixels = expected.astype(np.uint16) * 257
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), pixels[..., 0] if gray else pixels[..., ::-1])
    np.testing.assert_array_equal(read_image(tmp_path / f"a.{suffix}"), expected)


def test_floating_point_images_are_rejected(tmp_path):
    with pytest.raises(GeCoError, match=r"a\.tif holds floating-point"):
        read_image(save_image(tmp_path / "a.tif", LABEL.astype(np.float32)))


def test_junk_and_extra_top_directories_have_no_effect(tmp_path):
    root = write_dataset(tmp_path / "unzipped", names=("a", "day 2/a"))
    for junk in (".DS_Store", "._a.png", "Thumbs.db", "__MACOSX/a.png", ".ipynb_checkpoints/a.png"):
        for directory in (root / "images", root / "labels", tmp_path):
            (directory / junk).parent.mkdir(exist_ok=True)
            (directory / junk).write_bytes(b"junk")
    (tmp_path / "__MACOSX/images").mkdir()
    (root / "images/loop").symlink_to(root / "images")
    assert [record.name for record in open_dataset(tmp_path).records] == ["a", "day 2/a"]
    (root / "labels").rename(root / "masks")
    (root / "labels").mkdir()
    (root / "masks").rename(root / "labels/masks")
    assert [record.name for record in open_dataset(tmp_path).records] == ["a", "day 2/a"]


def test_the_description_may_be_in_the_parent_of_the_current_directory(tmp_path, monkeypatch):
    (write_dataset(tmp_path / "train") / "dataset.yaml").rename(tmp_path / "dataset.yaml")
    monkeypatch.chdir(tmp_path / "train")
    assert open_dataset(".").name == "."


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mask_is_aligned_with_the_image_as_a_viewer_shows_it(tmp_path, suffix, orientation):
    stored = Image.fromarray(np.dstack([np.kron(LABEL * 255, np.ones((8, 8), np.uint8))] * 3))
    stored.info["exif"] = make_exif(orientation).tobytes()
    shown = np.asarray(ImageOps.exif_transpose(stored))[..., 0] // 255
    write_dataset(tmp_path, label=shown)
    (tmp_path / "images/a.png").unlink()
    path = save_image(tmp_path / f"images/a.{suffix}", stored.convert("L"), exif=make_exif(orientation))
    validate_dataset(open_dataset(tmp_path))
    image, label = read_first_pair(tmp_path)
    np.testing.assert_array_equal(image[..., 0] > 127, label == 1)
    with open(path, "rb") as file:
        np.testing.assert_array_equal(to_rgb(Image.open(file)), image)


def test_a_mask_with_an_orientation_tag_is_rotated_too(tmp_path):
    write_dataset(tmp_path, label=np.rot90(LABEL, -1))
    save_image(tmp_path / "labels/a.png", LABEL, exif=make_exif(6))
    np.testing.assert_array_equal(read_first_pair(tmp_path)[1], np.rot90(LABEL, -1))


def test_a_mask_drawn_on_the_stored_pixels_names_the_orientation(tmp_path):
    save_image(write_dataset(tmp_path) / "images/a.png", make_random_image(), exif=make_exif(6))
    assert_rejected(tmp_path, "a.png", "EXIF")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_descriptions_as_editors_save_them(tmp_path, encoding):
    text = "classes:\r\n  - no\r\n  - 1\r\n  - {name: Forêt, includes: [null, 1.10]}\r\nignore: 9\r\n"
    dataset = open_dataset(write_dataset(tmp_path, text.encode(encoding)))
    assert [entry.name for entry in dataset.classes] == ["no", "1", "Forêt"]
    assert dataset.classes[2].includes == ("null", "1.10")


@pytest.mark.parametrize(
    ("description", "phrase"),
    [
        ("clases: [a, b]", "Did you mean `classes`"),
        ("classes: [a, {name: b, colour: [1, 2, 3]}]", "Did you mean `color`"),
        ("classes: [a, b]\nclasses: [b, a]", "line 2 repeats classes"),
        ("classes: [Road, road]", "names two classes"),
        ("classes: [a, {name: b, value: 0}]", "value 0 belongs to both"),
        ("classes: [a, b]\nignore: [1]", "value 1 belongs to both"),
        ("classes: [a, {name: b, color: [300, 0, 0]}]", "from 0 to 255"),
        ("classes: [a, {name: b, value: 1.5}]", "an integer"),
        ("classes: [a, b]\nrange: [9, 1]", "a low value and then"),
        ("classes: [a, b]\nbands: [1, 2]", "1 or 3 values"),
        ("classes: [a, b]\nbands: [1]", "is for TIFF"),
        ("classes: [a, b]\nlables:", "Did you mean `labels`"),
        ("classes: [a, b]\nimages: [x, y]", "`images` is ['x', 'y'], but must be one name"),
        ("classes: [a, b]\norientation: upright", "one of shown, stored"),
        ("classes: [a, b]\nignore: [[1, 2]]", "from 0 to 255"),
        ("classes: [a, {name: b, value: []}]", "`value` is"),
        ("classes: [a, [b]]", "must be a name"),
        ("classes: [a, {name: b, mirror: c}]", "the `mirror` of 'b' is 'c'"),
        ("classes: [a, {name: b, mirror: a}, {name: c, mirror: a}]", "two mirror classes"),
        ("classes: [{name: a, includes: x}, {name: b, includes: [X]}]", "twice under `includes`"),
        ("classes: &all [a, *all]", "refers to the value"),
        ("classes: [a, {value: 1}]", "index 1: the key `name` is missing"),
        ("classes: a, b", "must be a list such as"),
        ("classes: [a, b", "YAML"),
        ("classes: [é]".encode("latin-1"), "UTF-8"),
        ("", "no keys"),
        ("ignore: [3]", "neither"),
        (f"classes: {list(range(255))}", "the limit is 254"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_in_the_description(tmp_path, description, phrase):
    assert_rejected(write_dataset(tmp_path, description), "dataset.yaml", phrase)


def test_blank_keys_and_single_items_are_accepted(tmp_path):
    description = (
        "classes: [{name: ' a ', value: [0, -3]}, {name: b, includes: '[x]'}]\n"
        "ignore: -1\nanomaly: ~\nimages: .\\images\nlabels: []\nlabel_suffix: '*.png'\nrange:\nbands: null"
    )
    dataset = open_dataset(write_dataset(tmp_path, description))
    assert [(entry.name, entry.includes) for entry in dataset.classes] == [("a", ()), ("b", ("[x]",))]
    assert dataset.table.values == {0: 0, -3: 0, 1: 1, -1: 255, 255: 255}
    np.testing.assert_array_equal(dataset.read(dataset.records[0])[1], LABEL)


def test_254_classes(tmp_path):
    label = np.array([[*range(254), 255]], np.uint8)
    dataset = open_dataset(write_dataset(tmp_path, f"classes: {list(range(254))}", label))
    np.testing.assert_array_equal(dataset.read(dataset.records[0])[1], label)
    assert len({entry.color for entry in dataset.classes}) == 254


@pytest.mark.parametrize(
    ("description", "label", "expected"),
    [
        ("classes: [a, b]\nignore: [7]\nanomaly: [9]", [0, 1, 7, 9, 255], [0, 1, 255, 254, 255]),
        ("anomaly: [2]\nignore: [7]", [0, 1, 2, 7, 255], [0, 0, 254, 255, 255]),
        ("anomaly: [255]", [0, 255], [0, 254]),
        ("anomaly: [[255, 0, 0]]", [[0, 0, 0], [9, 8, 7], [255, 0, 0]], [0, 0, 254]),
        (f"{COLORED}\nignore: [[1, 2, 3]]", [[30, 20, 10], [1, 2, 3]], [1, 255]),
        ("classes: cityscapes", [0, 18, 255], [0, 18, 255]),
        ("classes: Cityscapes", [[0, 0, 142], [0, 0, 90], [0, 0, 0], [153, 153, 153]], [13, 255, 255, 5]),
        ("classes: cityscapes_label_ids", [0, 7, 33], [255, 0, 18]),
    ],
)
def test_ignored_and_anomalous_pixels(tmp_path, description, label, expected):
    dataset = open_dataset(write_dataset(tmp_path, description, np.array([label], np.uint8)))
    assert dataset.has_anomalies == (254 in expected)
    assert pickle.loads(pickle.dumps(dataset)).read(dataset.records[0])[1].tolist() == [expected]


@pytest.mark.parametrize(
    ("description", "label", "phrases"),
    [
        (PLAIN, LABEL * 7, ["a.png", "no class has: 7", "`ignore`"]),
        (PLAIN, LABEL * np.uint8(254), ["a.png", "no class has: 254"]),
        (PLAIN, LABEL.astype(np.uint16) * 257, ["a.png", "no class has: 257"]),
        (COLORED, COLORS[LABEL] + 1, ["a.png", "[11, 21, 31]", "`color`"]),
        (PLAIN, COLORS[LABEL], ["a.png", "[10, 20, 30]", "`color`"]),
        (PLAIN, LABEL * 255, ["masks of 0 and 255", "{name: crack, value: 255}"]),
        (PLAIN, np.dstack([LABEL * 255] * 3), ["masks of 0 and 255"]),
        ("classes: cityscapes", LABEL * 19 + 7, ["a.png", "26", "Cityscapes label ids"]),
        ("classes: [crack]", LABEL * 255, ["only one class", "background"]),
        (PLAIN, LABEL * 0, ["only one class", "blank"]),
        (PLAIN, LABEL * 0 + 255, ["Every pixel"]),
    ],
)
def test_labels_that_do_not_fit_the_classes(tmp_path, description, label, phrases):
    assert_rejected(write_dataset(tmp_path, description, label), *phrases)


def test_test_sets_are_validated_too(tmp_path):
    with pytest.raises(GeCoError, match="masks of 0 and 255"):
        validate_dataset(open_dataset(write_dataset(tmp_path, PLAIN, LABEL * 255)))
    with pytest.raises(GeCoError, match="no anomalous pixel"):
        validate_dataset(open_dataset(write_dataset(tmp_path, "anomaly: [1]", LABEL * 255)))


def test_one_bad_label_among_many_is_detected_before_training(tmp_path):
    write_dataset(tmp_path, names=[f"{n:03d}" for n in range(300)])
    save_image(tmp_path / "labels/003.png", LABEL * 9)  # an evenly spaced sample of 256 would skip this one
    assert_rejected(tmp_path, "003.png")


@pytest.mark.parametrize(("name", "image_format"), [("a.jpg", "JPEG"), ("a.png", "JPEG"), ("a.webp", "WEBP")])
def test_lossy_labels(tmp_path, name, image_format):
    (write_dataset(tmp_path) / "labels/a.png").unlink()
    save_image(tmp_path / "labels" / name, LABEL, format=image_format)
    assert_rejected(tmp_path, name, "compression", "PNG")


def test_different_sizes(tmp_path):
    save_image(write_dataset(tmp_path) / "images/a.png", make_random_image(5, 7))
    assert_rejected(tmp_path, "a.png", "7×5", "6×4")
    with pytest.raises(GeCoError, match="7×5"):
        read_first_pair(tmp_path)


@pytest.mark.parametrize("kept_fraction", [0, 0.8])
@pytest.mark.parametrize(
    "name", ["labels/a.png", *(f"images/a.{s}" for s in ("png", "jpg", "bmp", "tif", "webp"))]
)
def test_truncated_files(tmp_path, name, kept_fraction):
    noise = make_random_image(64, 64)
    (write_dataset(tmp_path, label=noise[..., 0] % 2) / name).with_suffix(".png").unlink()
    path = save_image(tmp_path / name, noise if "images" in name else noise[..., 0] % 2)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    assert_rejected(tmp_path, name, "truncated")


def test_bytes_after_the_end_of_a_image_are_no_truncation(tmp_path):
    path = write_dataset(tmp_path) / "images/a.png"
    path.write_bytes(path.read_bytes() + b"trailing metadata")
    assert check_dataset(tmp_path).is_usable


@pytest.mark.parametrize(
    ("extra", "phrase"),
    [
        ("images/b.png", "has no label"),
        ("labels/b.png", "has no image"),
        ("images/a.jpg", "have the same name"),
    ],
)
def test_unpaired_files(tmp_path, extra, phrase):
    save_image(write_dataset(tmp_path) / extra, LABEL)
    assert_rejected(tmp_path, extra, phrase)


@pytest.mark.parametrize("side", [11_000, 60_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_rejected_from_its_header(tmp_path, side):
    path = write_dataset(tmp_path) / "images/a.png"
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    assert_rejected(tmp_path, "a.png", "120 megapixels")


def test_missing_parts_of_a_directory(tmp_path):
    assert_rejected(tmp_path / "nowhere", "neither a directory nor")
    assert_rejected(tmp_path, "no images/")
    (write_dataset(tmp_path / "train") / "dataset.yaml").unlink()
    assert_rejected(tmp_path, "no dataset.yaml")
    write_dataset(tmp_path / "day")
    write_dataset(tmp_path / "night")
    assert_rejected(tmp_path, "several datasets")


def test_several_training_sets_merge_classes_by_name(tmp_path):
    label = np.array([[0, 1, 2, 255]], np.uint8)
    first = open_dataset(write_dataset(tmp_path / "1", "classes: [road, traffic light, sky]", label))
    second = open_dataset(write_dataset(tmp_path / "2", "classes: [car, Traffic_Light]\nanomaly: 2", label))
    classes = merge_classes([first, second])
    assert [entry.name for entry in classes] == ["road", "traffic light", "sky", "car"]
    assert len({entry.color for entry in classes}) == 4
    remapped = [pickle.loads(pickle.dumps(remap_classes(dataset, classes))) for dataset in (first, second)]
    validate_for_training(remapped)
    assert [dataset.read(dataset.records[0])[1].tolist() for dataset in remapped] == [
        [[0, 1, 2, 255]],
        [[3, 1, 254, 255]],
    ]
    with pytest.raises(GeCoError, match="lacks: car"):
        remap_classes(second, first.classes)


def test_sets_that_cannot_be_trained_on_together(tmp_path):
    fine = open_dataset(write_dataset(tmp_path / "1", "classes: [car, truck]"))
    coarse = open_dataset(
        write_dataset(tmp_path / "2", "classes: [sky, {name: car, includes: [car, truck]}]")
    )
    with pytest.raises(GeCoError, match="'car' includes 'truck'"):
        merge_classes([fine, coarse])
    with pytest.raises(GeCoError, match="anomalies only"):
        merge_classes([fine, open_dataset(write_dataset(tmp_path / "3", "anomaly: [1]"))])


def test_check_counts_pixels(tmp_path, capsys):
    label = np.array([[0, 0, 0, 1, 1, 255]], np.uint8)
    report = check_dataset(write_dataset(tmp_path, "classes: ['[/red]', b, c]", label, names=("a", "b")))
    assert report.is_usable
    assert report.to_json() == {
        "images": 2,
        "pixels": {"[/red]": 6, "b": 4, "c": 0},
        "ignored": 2,
        "problems": [],
    }
    report.print()
    printed = capsys.readouterr().out
    assert "[/red]" in printed and "50.00%" in printed


def test_check_lists_every_problem(tmp_path):
    write_dataset(tmp_path, names=("fine", "both", "size", "lonely"))
    (tmp_path / "images/both.png").write_bytes(b"")
    save_image(tmp_path / "labels/both.png", LABEL * 5)
    save_image(tmp_path / "labels/size.png", LABEL[:2])
    (tmp_path / "labels/lonely.png").unlink()
    problems = check_dataset(tmp_path).problems
    files = ["images/lonely.png", "labels/both.png", "images/both.png", "labels/size.png"]
    assert all(file in problem for file, problem in zip(files, problems, strict=True))


def test_a_palette_that_was_never_filled_in_holds_values(tmp_path):
    label = make_palette_label(LABEL * 0 + 1, np.zeros((256, 3)))
    assert (read_first_pair(write_dataset(tmp_path, PLAIN, label))[1] == 1).all()


def test_both_decoders_give_the_same_pixels(tmp_path):
    path = save_image(tmp_path / "é.png", make_random_image(33, 47))
    np.testing.assert_array_equal(read_image(path), make_random_image(33, 47))
    with Image.open(path) as image:
        np.testing.assert_array_equal(to_rgb(image), make_random_image(33, 47))


def test_check_finds_damage_in_the_middle_of_a_image(tmp_path):
    path = write_dataset(tmp_path) / "images/a.png"
    data = path.read_bytes()
    path.write_bytes(data[:41] + bytes(20) + data[61:])
    (problem,) = check_dataset(tmp_path).problems
    assert "images/a.png is truncated or damaged" in problem
