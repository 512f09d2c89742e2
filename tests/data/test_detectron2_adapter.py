"""Registered datasets, read by Detectron2's `DatasetMapper` and `SemSegEvaluator`."""

import pickle

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
from detectron2.evaluation import SemSegEvaluator
from PIL import Image

from dataset_builders import LABEL, make_palette_label, make_random_image, save_image
from geco.data import DATASET_NAMES, IntensityMapping, open_dataset, validate_for_training
from geco.data.detectron2_adapter import CatalogPathHandler
from geco.errors import GeCoError

MAPPER = DatasetMapper(is_train=False, augmentations=[], image_format="RGB")
POC_FRAME = "fog/val/G/G_frame_1_rgb_anon"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    return tmp_path


def add_gta5_pair(root):
    save_image(root / "gta5/images/00001.png", make_random_image(1, 5))
    save_image(root / "gta5/labels/00001.png", make_palette_label([[7, 7, 26, 26, 0]]))  # road, car, void


def test_the_evaluator_scores_class_indices_and_no_file_is_written(root):
    add_gta5_pair(root)
    paths = set(root.rglob("*"))
    sample = MAPPER(DatasetCatalog.get("gta5")[0])
    assert sample["sem_seg"].tolist() == [[0, 0, 13, 13, 255]]
    evaluator = SemSegEvaluator("gta5", distributed=False)
    evaluator.reset()
    evaluator.process([sample], [{"sem_seg": F.one_hot(torch.tensor([[0, 13, 13, 13, 5]])).movedim(-1, 0)}])
    metrics = evaluator.evaluate()["sem_seg"]
    assert [metrics[key] for key in ("IoU-road", "IoU-car", "pACC")] == pytest.approx([50, 200 / 3, 75])
    assert set(root.rglob("*")) == paths


def test_synthia_labels_are_read_from_16_bit_channels(root):
    save_image(root / "synthia/RGB/0000000.png", make_random_image(1, 3))
    (root / "synthia/GT/LABELS").mkdir(parents=True)
    cv2.imwrite(
        str(root / "synthia/GT/LABELS/0000000.png"), np.uint16([[(0, 900, raw) for raw in (3, 8, 0)]])
    )
    assert MAPPER(DatasetCatalog.get("synthia")[0])["sem_seg"].tolist() == [[0, 13, 255]]


def test_mapillary_val_has_half_the_size(root):
    save_image(root / "mapillary/validation/images/a.jpg", make_random_image(8, 12))
    save_image(
        root / "mapillary/validation/labels/a.png",
        make_palette_label(np.kron(LABEL * 2 + 13, np.ones((2, 2)))),
    )
    sample = MAPPER(DatasetCatalog.get("mapillary_val")[0])
    assert sample["image"].shape == (3, sample["height"], sample["width"]) == (3, 4, 6)
    np.testing.assert_array_equal(sample["sem_seg"], LABEL)


def test_acdc_poc_images_are_rebuilt_from_their_differences(root):
    frame, expected = make_random_image(seed=1), make_random_image(seed=2)
    save_image(root / f"acdc/rgb_anon/{POC_FRAME}.png", frame)
    save_image(root / f"acdc_poc/gt/{POC_FRAME}_cat.png", LABEL * 93 + 7)
    difference_path = root / f"acdc_poc/rgb_anon/{POC_FRAME}_cat.npz"
    difference_path.parent.mkdir(parents=True)
    np.savez(difference_path, img=expected - frame)
    sample = MAPPER(DatasetCatalog.get("acdc_poc")[0])
    np.testing.assert_array_equal(sample["image"].movedim(0, -1), expected)
    np.testing.assert_array_equal(sample["sem_seg"], LABEL * 255)


@pytest.mark.parametrize("name", [name for name in DATASET_NAMES if name.startswith("scenes")])
def test_generated_scenes_are_served_without_files(name):
    dataset = open_dataset(name)
    image, label = dataset.read(dataset.records[1])
    sample = MAPPER(DatasetCatalog.get(name)[1])
    np.testing.assert_array_equal(sample["image"].movedim(0, -1), image)
    np.testing.assert_array_equal(sample["sem_seg"], np.where(label == 254, 255, label))


def test_a_worker_process_gets_the_handler_by_unpickling_an_entry(root):
    add_gta5_pair(root)
    uri = DatasetCatalog.get("gta5")[0]["sem_seg_file_name"]
    assert b"geco.data" in pickle.dumps(uri)
    stream = CatalogPathHandler(open_dataset)._open(uri, "rb")
    assert np.array(Image.open(stream)).tolist() == [[0, 0, 13, 13, 255]]


@pytest.fixture
def register_entries():
    def register(entries, class_names):
        DatasetCatalog.register("entries", lambda: entries)
        MetadataCatalog.get("entries").set(stuff_classes=class_names)
        return open_dataset("entries")

    yield register
    DatasetCatalog.remove("entries")
    MetadataCatalog.remove("entries")


def test_entries_can_be_registered_under_another_name(root, register_entries):
    add_gta5_pair(root)
    dataset = register_entries(DatasetCatalog.get("gta5")[:1], MetadataCatalog.get("gta5").stuff_classes)
    validate_for_training([dataset])
    image, label = dataset.read(dataset.records[0])
    np.testing.assert_array_equal(image, make_random_image(1, 5))
    assert label.tolist() == [[0, 0, 13, 13, 255]]


def register_image_with_label_uri(root, register_entries, pixels):
    add_gta5_pair(root)
    entry = DatasetCatalog.get("gta5")[0] | {"file_name": str(save_image(root / "other.png", pixels))}
    return register_entries([entry], MetadataCatalog.get("gta5").stuff_classes)


def test_an_entry_with_a_uri_gets_nodata_masking(root, register_entries):
    rgba = np.dstack([make_random_image(1, 5), np.uint8([[255, 0, 255, 0, 255]])])
    dataset = register_image_with_label_uri(root, register_entries, rgba)
    label = dataset.read(dataset.records[0])[1]
    assert label.dtype == np.uint8 and label.tolist() == [[0, 255, 13, 255, 255]]
    assert dataset.read_nodata(dataset.records[0]).tolist() == [[False, True, False, True, False]]


def test_an_entry_with_a_uri_gets_the_intensity_mapping(root, register_entries):
    dataset = register_image_with_label_uri(root, register_entries, np.uint16([[0, 1000, 1200, 2000, 3000]]))
    image, _ = dataset.with_intensity_mapping(IntensityMapping((1000, 2000))).read(dataset.records[0])
    assert image[..., 0].tolist() == [[0, 0, 51, 255, 255]]


def test_an_entry_with_a_uri_must_match_its_label_size(root, register_entries):
    dataset = register_image_with_label_uri(root, register_entries, make_random_image(2, 5))
    with pytest.raises(GeCoError, match=r"is 5×2, but its label geco://gta5/label/00001\.png is 5×1"):
        validate_for_training([dataset])
