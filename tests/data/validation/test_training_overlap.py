"""No split serves for both training and testing, and copies of training images are reported."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from dataset_builders import make_random_image, save_image
from geco import check
from geco.data import open_dataset
from geco.data.sources.file_dataset import FileDataset
from geco.data.validation.overlap import find_overlaps
from geco.engine.plan import TrainingPlan
from geco.engine.request import TrainingRequest
from model_builders import MICRO_LIGHT


def make_image(seed):
    return Image.fromarray(
        cv2.resize(make_random_image(9, 12, seed), (128, 96), interpolation=cv2.INTER_CUBIC)
    )


def write_dataset(root, images):
    """`images` maps `split/file name` to an image. JPEG files get quality 60."""
    for name, image in images.items():
        path = Path(name)
        save_image(root / path.parent / "images" / path.name, image, quality=60)
        save_image(
            root / path.parent / "labels" / f"{path.stem}.png", np.tri(*image.size[::-1], dtype=np.uint8)
        )
    (root / "dataset.yaml").write_text("classes: [ground, crack]")
    return str(root)


def make_plan(dataset_path, output_directory):
    overrides = {"DATASETS.TRAIN": [dataset_path], "OUTPUT_DIR": str(output_directory)}
    return TrainingPlan(TrainingRequest(MICRO_LIGHT, overrides, resume=False, overwrite=False), "cpu")


def list_warnings(dataset_path):
    overlaps = find_overlaps([open_dataset(dataset_path, "train")], [open_dataset(dataset_path, "test")])
    return [overlap.format_warning() for overlap in overlaps]


@pytest.mark.parametrize(("first", "second"), [("val", "test"), ("Validation", "test2"), ("test1", "test2")])
def test_without_a_training_split_two_held_out_splits_have_different_roles(tmp_path, first, second):
    path = write_dataset(
        tmp_path / "data", {f"{first}/a.png": make_image(0), f"{second}/b.png": make_image(1)}
    )
    plan = make_plan(path, tmp_path / "run")
    datasets = plan.train_sets[0], plan.evaluation_runner.datasets[0], open_dataset(path, "test")
    assert [[record.image.stem for record in dataset.records] for dataset in datasets] == [
        ["a"],
        ["b"],
        ["b"],
    ]


def test_check_does_not_compare_a_split_with_itself(tmp_path):
    assert "notes" not in check(
        write_dataset(tmp_path, {"val/a.png": make_image(0), "test/b.png": make_image(1)})
    )


@pytest.mark.parametrize("has_test_split", [False, True])
def test_a_validation_split_that_lists_training_images_is_not_chosen(tmp_path, has_test_split):
    path = write_dataset(tmp_path / "data", {"a.png": make_image(0), "b.png": make_image(1)})
    for split, names in ({"train": "a", "val": "a"} | ({"test": "b"} if has_test_split else {})).items():
        Path(path, f"{split}.txt").write_text(names)
    test_names = list(make_plan(path, tmp_path / "run").cfg.DATASETS.TEST)
    assert test_names == ([f"{path}:test"] if has_test_split else [])


TRANSFORMS = {
    "resaved": lambda image: image,
    "mirrored": ImageOps.mirror,
    "flipped": ImageOps.flip,
    "rotated": lambda image: image.rotate(90, expand=True),
    "stretched": lambda image: image.resize((300, 300)),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "gray": ImageOps.grayscale,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transformed_copy_is_reported(tmp_path, transform):
    images = {f"train/{seed}.png": make_image(seed) for seed in range(3)}
    images |= {"val/copy.jpg": TRANSFORMS[transform](make_image(1)), "val/0.jpg": make_image(9)}
    (warning,) = list_warnings(write_dataset(tmp_path, images))
    assert "1 of the 2" in warning and "copy.jpg" in warning and "train/images/1.png" in warning


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255)])
def test_frames_of_a_fixed_camera_are_not_copies(tmp_path, color):
    frames = {"train/a.png": make_image(0), "val/a.png": make_image(0)}
    for frame, left in zip(frames.values(), (20, 90), strict=True):
        frame.paste(color, (left, 40, left + 4, 44))
    assert list_warnings(write_dataset(tmp_path, frames)) == []


def test_constant_images_match_only_if_identical_and_damaged_ones_never(tmp_path):
    levels = {"train/a.png": 10, "train/b.jpg": 0, "val/same.png": 10, "val/other.png": 200, "val/b.jpg": 0}
    path = write_dataset(tmp_path, {name: Image.new("L", (32, 32), level) for name, level in levels.items()})
    for damaged in tmp_path.rglob("b.jpg"):
        damaged.write_bytes(b"not a JPEG")
    (warning,) = list_warnings(path)
    assert "1 of the 3" in warning and "same.png" in warning


def test_the_plan_records_the_overlap_for_the_results(tmp_path):
    images = {"train/a.png": make_image(0), "val/b.jpg": make_image(0), "val/c.jpg": make_image(1)}
    path = write_dataset(tmp_path / "data", images)
    overlap = {"count": 1, "images": {"val/b": f"{path}/train/images/a.png"}}
    assert make_plan(path, tmp_path / "run").extra_results == {f"{path}:val": {"training_overlap": overlap}}


def test_a_second_comparison_decodes_only_the_candidates(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    images = {f"train/{seed}.bmp": make_image(seed) for seed in range(100)} | {"val/a.jpg": make_image(7)}
    path, decoded, read_image = write_dataset(tmp_path / "data", images), [], FileDataset.read_image
    warnings = list_warnings(path)
    monkeypatch.setattr(
        FileDataset, "read_image", lambda self, file: decoded.append(file.name) or read_image(self, file)
    )
    assert list_warnings(path) == warnings and decoded == ["a.jpg", "7.bmp"]
    save_image(Path(path, "train/images/7.bmp"), make_image(200))
    assert list_warnings(path) == []
