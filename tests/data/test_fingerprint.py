"""Dataset fingerprints, which checkpoints and studies store."""

import shutil
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from dataset_builders import LABEL, save_image
from geco.data import open_dataset
from geco.data.fingerprint import compute_content_fingerprint, compute_fingerprint

DESCRIPTION = """
classes: [{name: background, color: [1, 2, 3]}, {name: forêt, value: [1, 4], includes: tree, mirror: forêt}]
ignore: [9, [7, 7, 0]]
anomaly: 8
range: [0, 255]
orientation: shown
"""


@pytest.fixture(autouse=True)
def write_datasets(tmp_path, monkeypatch):
    """Write PGM files, whose bytes do not depend on a compression library."""
    monkeypatch.chdir(tmp_path)
    for images, labels in (
        ("masks/images", "masks/labels"),
        ("preset/images", "preset/labels"),
        ("voc/JPEGImages", "voc/SegmentationClass"),
    ):
        save_image(Path(images, "a.pgm"), LABEL * 99)
        save_image(Path(labels, "a.pgm"), LABEL)
    Path("masks/dataset.yaml").write_text(DESCRIPTION, "utf-8")
    Path("preset/dataset.yaml").write_text("classes: cityscapes_label_ids")
    entry = {"file_name": "masks/images/a.pgm", "sem_seg_file_name": "masks/labels/a.pgm"}
    DatasetCatalog.register("registered", lambda: [entry])
    MetadataCatalog.get("registered").set(stuff_classes=["a", "b"])
    yield
    DatasetCatalog.remove("registered")
    MetadataCatalog.remove("registered")


def compute_fingerprints(name):
    dataset = open_dataset(name)
    return compute_fingerprint(dataset), compute_content_fingerprint(dataset)


# As the release with checkpoint format 3 stored them.
STORED_FINGERPRINTS = {
    "masks": ("1 images, caba6d448a12bfef, labels 1bf05007", "9f74976d9ccdfdf6169c191dd472004a"),
    "preset": ("1 images, caba6d448a12bfef, labels 44a5f789", "9e7bb1b6d399696f1f9c1d1dda746ddb"),
    "voc": ("1 images, caba6d448a12bfef, labels 1bf05007", "3c6f8ac44d5b51bdee88d4b506a3a3a1"),
    "registered": ("1 images, caba6d448a12bfef, labels 1bf05007", "e6a346a074bc9e48534db9fa58cb12ce"),
    "scenes_unknown": ("16 images, eb4dd3cddccd43f0, labels e3b0c442", "3c172a7701f18f5c017fd7aca01b8064"),
}


@pytest.mark.parametrize("name", STORED_FINGERPRINTS)
def test_fingerprints_match_the_stored_ones(name):
    assert compute_fingerprints(name) == STORED_FINGERPRINTS[name]


def test_a_copy_has_the_same_fingerprints():
    assert compute_fingerprints(shutil.copytree("masks", "copy")) == compute_fingerprints("masks")


@pytest.mark.parametrize(("directory", "expected"), [("images", [False, True]), ("labels", [True, True])])
def test_only_the_content_fingerprint_detects_an_image_edit_of_equal_size(directory, expected):
    before = compute_fingerprints("masks")
    save_image(Path("masks", directory, "a.pgm"), 1 - LABEL)
    assert [old != new for old, new in zip(before, compute_fingerprints("masks"), strict=True)] == expected
