"""Directories with other names, splits, mirrored classes, and the scan cache."""

import json
import os
import shutil

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from dataset_builders import LABEL, make_random_image, save_image, write_dataset
from geco import GeCoError, check
from geco.commands.check import check_dataset
from geco.data import SemanticClass, open_dataset, validate_dataset, validate_for_training
from geco.data.loading.augmentation import Augmentation
from geco.data.sources.file_dataset import FileDataset
from geco.data.taxonomy.flipping import compute_flip_permutation
from geco.tiling.windows import SlidingWindows
from run_builders import run_cli, run_short_training, write_blocks_dataset

CLASSES = "classes: [background, {name: vessel, value: 255}]"
MASK = np.kron(LABEL, np.full((8, 8), 255, np.uint8))
LAYOUTS = {
    "drive": (
        [
            "training/images/{}_training.tif",
            "training/1st_manual/{}_manual1.gif",
            "training/mask/{}_mask.gif",
        ],
        "labels: 1st_manual\nimage_suffix: _training\nlabel_suffix: _manual1",
    ),
    "chase": (["{}.jpg", "{}_1stHO.png", "{}_2ndHO.png"], "label_suffix: _1stHO"),
    "stare": (
        ["stare-images/{}.ppm", "labels-ah/{}.ah.ppm"],
        "images: stare-images\nlabels: labels-ah\nlabel_suffix: .ah",
    ),
    "roads": (["train/{}_sat.jpg", "train/{}_mask.png"], "image_suffix: _sat.jpg\nlabel_suffix: _mask.png"),
    "types": (["{}.jpg", "{}.png"], "label_suffix: .png"),
    "nested": (["{}.jpg", "masks/{}.png"], "images: .\nlabels: masks"),
}


def write_layout(root, image, label, *others):
    for number in range(3):
        save_image(root / image.format(f"im_{number}"), make_random_image(*MASK.shape, seed=number))
        for pattern in (label, *others):
            save_image(root / pattern.format(f"im_{number}"), MASK if pattern == label else 255 - MASK)
    return root


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_suggested", [False, True])
def test_a_few_lines_describe_a_publishers_directory_and_check_finds_them(tmp_path, layout, is_suggested):
    patterns, lines = LAYOUTS[layout]
    suggestion = check_dataset(write_layout(tmp_path, *patterns)).problems[0].partition("\n\n")[2]
    (tmp_path / "dataset.yaml").write_text(suggestion if is_suggested else f"{lines}\n{CLASSES}")
    report = check(tmp_path)
    assert not report["problems"] and list(report["pixels"].values())[1] == 3 * (MASK > 0).sum()


def test_the_suggestion_has_the_colors_or_the_void_that_it_finds(tmp_path):
    colored = np.uint8([[[0, 0, 0], [9, 200, 30]]])
    for name, label in (("colors", colored), ("void", np.uint8([[0, 1, 2, 255]]))):
        (write_dataset(tmp_path / name, label=label) / "dataset.yaml").unlink()
    assert "color: [9, 200, 30]" in check_dataset(tmp_path / "colors").problems[0]
    assert "ignore: [255]" in check_dataset(tmp_path / "void").problems[0]


def test_files_that_do_not_pair_get_the_lines_that_would(tmp_path):
    write_layout(tmp_path, "images/{}_test.tif", "labels/{}_manual1.gif")
    (tmp_path / "dataset.yaml").write_text(CLASSES)
    lines = check(tmp_path)["problems"][0].partition("\n")[2]
    assert lines == "image_suffix: _test\nlabel_suffix: _manual1"


def test_an_odd_suffix_among_files_that_pair_is_read(tmp_path):
    labels = write_dataset(tmp_path, names=("van1", "van2")) / "labels"
    (labels / "van2.png").rename(labels / "van2_mask.png")
    assert len(open_dataset(tmp_path).records) == 2


@pytest.mark.parametrize("layout", ["{kind}/{split}/{name}", "{split}/{kind}/{name}", "{kind}/{name}"])
@pytest.mark.parametrize("held_out", ["val", "valid", "test"])
def test_splits_inside_outside_and_in_lists(tmp_path, layout, held_out):
    for seed, (split, name) in enumerate((("train", "a"), ("train", "b"), (held_out, "c"))):
        for kind, pixels in (("images", make_random_image(seed=seed)), ("labels", LABEL)):
            save_image(tmp_path / (layout.format(kind=kind, split=split, name=name) + ".png"), pixels)
    if "split" not in layout:
        (tmp_path / "train.txt").write_bytes(b"\xef\xbb\xbfa\r\nimages\\b.png labels\\b.png\r\n")
        (tmp_path / f"{held_out}.txt").write_text("./images/c.png")
    (tmp_path / "dataset.yaml").write_text("classes: [ground, crack]")

    def join_stems(name, purpose=""):
        return "".join(sorted(record.image.stem for record in open_dataset(name, purpose).records))

    assert (join_stems(tmp_path, "train"), join_stems(tmp_path, "test")) == ("ab", "c")
    assert (join_stems(f"{tmp_path}:{held_out}", "train"), join_stems(f"{tmp_path}:all", "train")) == (
        "c",
        "abc",
    )
    with pytest.raises(GeCoError, match=r"no split .*night. The dataset has: .*train"):
        open_dataset(f"{tmp_path}:night")


def test_an_image_in_both_sets_is_reported(tmp_path, caplog):
    training, test = (
        write_blocks_dataset(tmp_path / "set/train"),
        write_blocks_dataset(tmp_path / "set/val", seed=1),
    )
    shutil.copy(f"{training}/images/0.png", f"{test}/images/3.png")
    run_short_training(training, tmp_path / "run", DATASETS__TEST=test, SOLVER__MAX_ITER=1)
    assert "1 of the 5 images" in caplog.text and "val/images/3.png" in caplog.text
    assert "val/images/3.png" in check(tmp_path / "set")["notes"][0]


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["skin", "left_eye", "Right Eye"], [0, 2, 1]),
        (["LeftArm", "l_ear", "RightArm", "r_ear"], [2, 3, 0, 1]),
        (["left lane", "upright", "l", "r"], []),
        (["port>starboard", "starboard", "left>left", "right"], [1, 0, 2, 3]),
    ],
)
def test_the_flip_permutation(names, order):
    parts = (name.partition(">") for name in names)
    assert (
        compute_flip_permutation([SemanticClass(name, (0, 0, 0), mirror=other) for name, _, other in parts])
        == order
    )


def test_mirrored_classes_swap_in_crops_and_in_test_views(tmp_path):
    label = np.repeat(np.uint8([[1, 0, 2]]), 16, 1).repeat(16, 0)
    data = write_dataset(
        tmp_path / "data", "classes: [skin, {name: port, mirror: starboard}, starboard]", label
    )
    cfg = run_short_training(str(data), tmp_path / "run", SOLVER__MAX_ITER=1).config
    assert cfg["INPUT"]["MIRRORED_CLASSES"] == [0, 2, 1]
    crop = Augmentation((16,), 99, (16, 48), mirrored_classes=(0, 2, 1))
    for seed in range(6):
        np.testing.assert_array_equal(
            crop(make_random_image(16, 48), label, np.random.default_rng(seed))[1], label
        )
    one_hot = torch.eye(3)[torch.tensor(label).long()].permute(2, 0, 1)
    views = SlidingWindows((16, 48), 0, flip=True, mirrored_classes=(0, 2, 1))
    maps = views(
        lambda _: {"class_map": one_hot[None].clone()},
        make_random_image(16, 48),
        (16, 48),
        torch.device("cpu"),
    )
    torch.testing.assert_close(maps["class_map"], one_hot)


def test_check_draws_labels_on_their_images(tmp_path):
    data = write_dataset(tmp_path / "data", "classes: [a, {name: b, color: [250, 0, 9]}]", MASK // 255)
    assert run_cli("check", data, "--output", tmp_path / "out") == 0
    is_red = (np.array(Image.open(tmp_path / "out/samples.png")) == (250, 0, 9)).all(-1)
    assert is_red.sum() == pytest.approx(LABEL.mean() * 512 * 341, rel=0.15)


def test_a_second_start_reads_only_what_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data = write_dataset(tmp_path / "data", names=[f"{number:03}" for number in range(600)])
    decoded, decode_label = [], FileDataset.decode_label
    monkeypatch.setattr(
        FileDataset, "decode_label", lambda self, record: decoded.append(record) or decode_label(self, record)
    )

    def count_decoded_labels():
        decoded.clear()
        assert validate_for_training([open_dataset(data)]) == {LABEL.shape}
        return len(decoded)

    files = set(data.rglob("*"))
    assert (count_decoded_labels(), count_decoded_labels()) == (600, 0) and set(data.rglob("*")) == files
    write_dataset(data, names=["300 new"])
    assert 0 < count_decoded_labels() < 500

    before = (path := data / "labels/007.png").stat()
    path.write_bytes(path.read_bytes()[:-30] + bytes(30))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(GeCoError, match=r"007\.png"):
            validate_dataset(open_dataset(data))
    (write_dataset(data, names=["007"]) / "dataset.yaml").write_text(
        "classes: [ground, {name: crack, value: 2}]"
    )
    with pytest.raises(GeCoError, match="no class has"):
        validate_dataset(open_dataset(data))


def test_a_corrupt_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data = write_dataset(tmp_path / "data", names=[f"{number:03}" for number in range(100)])
    validate_dataset(open_dataset(data))
    (cache_file,) = (tmp_path / "cache").rglob("*.json")
    entries = json.loads(cache_file.read_text())
    cache_file.write_text(json.dumps({key: [[1], [], [], []] for key in entries}))
    assert validate_for_training([open_dataset(data)]) == {LABEL.shape}
    assert json.loads(cache_file.read_text()) == entries


def test_two_splits_of_one_directory_do_not_evict_each_other(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    names = [f"{number:03}" for number in range(200)]
    data = write_dataset(tmp_path / "data", names=names)
    (data / "train.txt").write_text("\n".join(names[:100]))
    (data / "val.txt").write_text("\n".join(names[100:]))
    for purpose in ("train", "test"):
        validate_dataset(open_dataset(data, purpose))
    monkeypatch.setattr(FileDataset, "decode_label", lambda self, record: pytest.fail(f"Decoded {record}"))
    for purpose in ("train", "test"):
        assert validate_dataset(open_dataset(data, purpose)).counts.sum() == 100 * LABEL.size


def test_a_change_of_bands_invalidates_the_cached_nodata_count(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data = write_dataset(tmp_path / "data", names=[f"{number:03}" for number in range(100)])
    pixels = np.full((*LABEL.shape, 3), 9, np.uint8)
    pixels[0, 0, 0] = 0  # no data in the first band only
    for path in list((data / "images").iterdir()):
        tifffile.imwrite(
            path.with_suffix(".tif"), pixels, photometric="rgb", extratags=[(42113, "s", 0, "0")]
        )
        path.unlink()
    for band, expected_count in ((1, 100), (2, 0)):
        (data / "dataset.yaml").write_text(f"classes: [ground, crack]\nbands: [{band}]")
        assert validate_dataset(open_dataset(data)).counts[255] == expected_count


def test_a_corrupt_intensity_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data = write_dataset(tmp_path / "data", names=[f"{number:03}" for number in range(100)])
    save_image(data / "images/000.png", np.full(LABEL.shape, 4000, np.uint16))
    assert open_dataset(data).intensity_mapping.range == (0, 4095)
    (cache_file,) = (tmp_path / "cache").rglob("*.json")
    cache_file.write_text(json.dumps({key: [[1]] for key in json.loads(cache_file.read_text())}))
    assert open_dataset(data).intensity_mapping.range == (0, 4095)
