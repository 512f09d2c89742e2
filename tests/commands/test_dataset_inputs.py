"""Commands that take images skip the masks of a dataset directory."""

from pathlib import Path

import numpy as np
import pytest

from geco.commands.inputs import find_sources
from prediction_builders import save_image

CLASSES = "classes: [ground, crack]\n"

# The description, the images and the masks.
LAYOUTS = {
    "default": (CLASSES, "images/a.png images/unlabeled.png", "labels/a.png labels/orphan.png"),
    "named": (CLASSES + "images: x\nlabels: y", "train/x/a.jpg test/x/b.jpg", "train/y/a.png train/y/c.png"),
    "flat": (CLASSES + "label_suffix: _m", "a.png b.png unlabeled.png", "a_m.png a_2nd.png b_m.png"),
    "file_type": (CLASSES + "label_suffix: .png", "a.jpg", "a.png"),
    "nested": (CLASSES + "images: x\nlabels: x/y", "x/a.png", "x/y/a.png"),
    "two_sets": (CLASSES + "images: x\nlabels: y", "day/x/a.png dusk/x/a.png", "day/y/a.png dusk/y/a.png"),
    "misleading_names": (CLASSES + "images: masks\nlabels: images", "masks/a.png", "images/a.png"),
    "invalid_description": ("classes: [", "images/a.png", "labels/a.png"),
    "undescribed": ("", "val/images/a.png", "val/masks/a.png val/labels-2/a.png val/2nd_manual/a.gif"),
    "voc": ("", "JPEGImages/a.jpg", "SegmentationClass/a.png SegmentationObject/a.png"),
    "cityscapes": ("", "leftImg8bit/val/a.png", "gtFine_trainvaltest/gtFine/val/a_gtFine_color.png"),
    "acdc": ("", "rgb_anon_trainvaltest/rgb_anon/fog/a.png", "gt_trainval/gt/fog/a.png"),
    "mapillary": ("", "training/images/a.jpg", "training/v1.2/labels/a.png training/v1.2/instances/a.png"),
    "synthia": ("", "RGB/0.png", "GT/LABELS/0.png GT/COLOR/0.png"),
    "road_anomaly": ("", "frames/a.jpg", "frames/a.labels/labels_semantic.png"),
    "fishyscapes": ("", "leftImg8bit/test/a_leftImg8bit.png", "0000_a_labels.png"),
    "no_dataset": ("", "labels/wine.png masks/venice.png a_mask.png", ""),
    "image_subdirectories": ("", "images/masks/a.png images/hats/a.png labels/wine.jpg", ""),
}


def write_layout(directory, layout):
    description, images, masks = LAYOUTS[layout]
    for name in f"{images} {masks}".split():
        save_image(directory / name, np.zeros((4, 4), np.uint8))
    if description:
        (directory / "dataset.yaml").write_text(description)
    return {directory / name for name in images.split()}


def find_paths(*inputs):
    return {source.path for source in find_sources(inputs)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_are_skipped_in_a_dataset_and_in_its_parent(tmp_path, layout):
    expected = write_layout(tmp_path / "data/set", layout)
    assert find_paths(tmp_path / "data/set") == expected
    assert find_paths(tmp_path) == expected


def test_masks_are_skipped_in_one_split(tmp_path, monkeypatch):
    write_layout(tmp_path, "named")
    monkeypatch.chdir(tmp_path / "train")
    assert [source.name for source in find_sources([Path()])] == ["x/a"]


def test_masks_that_are_named_are_inputs(tmp_path):
    write_layout(tmp_path, "default")
    masks = {tmp_path / "labels/a.png", tmp_path / "labels/orphan.png"}
    assert find_paths(tmp_path / "labels") == find_paths(*masks) == masks
