import json
import os
import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

from geco.data.dataset import SemanticClass
from geco.data.loading.pasting import Outlier
from geco.data.outliers import CocoOutliers, PastedDataset, ShapeOutliers, open_outliers
from geco.errors import GeCoError
from geco.utils.label_values import IGNORE, OUTLIER
from training_input_builders import NoiseDataset, make_small_config

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
SQUARE = [[2, 2, 10, 2, 10, 10, 2, 10]]
CATEGORIES = {1: "person", 2: "teddy bear", 3: "dog"}


def write_coco(directory, images, split="train2017"):
    """`images` holds each image's height, width and (category, segmentation) pairs."""
    content = {
        "images": [],
        "annotations": [],
        "categories": [{"id": n, "name": c} for n, c in CATEGORIES.items()],
    }
    for name in (split, "annotations"):
        (directory / name).mkdir(exist_ok=True)
    for n, (height, width, objects) in enumerate(images):
        cv2.imwrite(str(directory / split / f"{n}.jpg"), np.full((height, width), 200, np.uint8))
        content["images"].append({"id": n, "file_name": f"{n}.jpg", "height": height, "width": width})
        content["annotations"] += [{"image_id": n, "category_id": c, "segmentation": s} for c, s in objects]
    path = directory / "annotations" / f"instances_{split}.json"
    path.write_text(json.dumps(content))
    return path


def open_coco(directory, split=None):
    cfg = make_small_config(DATASETS__OUTLIERS=str(directory), INPUT__OUTLIERS__MIN_IMAGE_SIZE=1)
    return open_outliers(cfg, [], split)


def test_masks_are_the_union_of_polygons_and_crowds(tmp_path):
    last_column = {"size": [20, 30], "counts": [580, 20]}
    write_coco(tmp_path, [(20, 30, [(3, [[1, 1, 5, 5], *SQUARE]), (2, last_column)])])
    outlier = pickle.loads(pickle.dumps(open_coco(tmp_path)))[0]
    expected = np.zeros((20, 30), np.uint8)
    expected[2:10, 2:10] = expected[:, -1] = 1
    np.testing.assert_array_equal(outlier.mask, expected)
    assert outlier.image.shape == (20, 30, 3)


def test_train_is_preferred_and_val_can_be_chosen(tmp_path):
    write_coco(tmp_path, [(20, 20, [(category, SQUARE)]) for category in CATEGORIES], "val2017")
    assert len(open_coco(tmp_path)) == 2  # never the person
    with pytest.raises(GeCoError, match=r"not a COCO directory.*instances_train2017"):
        open_coco(tmp_path, "train2017")
    write_coco(tmp_path, [(20, 20, [(3, SQUARE)])])
    assert (len(open_coco(tmp_path)), len(open_coco(tmp_path, split="val2017"))) == (1, 2)


def test_an_unusable_directory_reports_the_count_per_filter(tmp_path):
    dog = (3, SQUARE)
    known = [(20, 20, [dog, (1, SQUARE)]), (20, 20, [(2, SQUARE)])]
    write_coco(tmp_path, [(20, 20, [dog]), *known, (20, 15, [dog]), (20, 20, []), (20, 20, [(3, [])])])
    cfg = make_small_config(DATASETS__OUTLIERS=str(tmp_path), INPUT__OUTLIERS__MIN_IMAGE_SIZE=20)
    classes = [SemanticClass("Teddy_Bear", (0, 0, 0))]
    assert (len(open_outliers(cfg, [])), len(open_outliers(cfg, classes))) == (2, 1)
    (tmp_path / "train2017" / "0.jpg").unlink()
    expected = r"0 of 6 .* 1 are missing .*; 2 show a training class .*; 1 have a side .*; 2 have no object"
    with pytest.raises(GeCoError, match=expected):
        open_outliers(cfg, classes)


@pytest.mark.parametrize("text", ["", '{"images": [', "[]", '{"images": []}'])
def test_a_damaged_instance_file_is_named(tmp_path, text):
    write_coco(tmp_path, []).write_text(text)
    with pytest.raises(GeCoError, match=r"instances_train2017\.json is not a COCO instance file"):
        open_coco(tmp_path)


def test_a_resized_image_is_named(tmp_path):
    write_coco(tmp_path, [(20, 30, [(3, SQUARE)])])
    cv2.imwrite(str(tmp_path / "train2017" / "0.jpg"), np.zeros((10, 15), np.uint8))
    with pytest.raises(GeCoError, match=r"0\.jpg is 15×10 pixels.* 30×20"):
        open_coco(tmp_path)[0]


def test_real_masks_equal_those_of_the_coco_api():
    directory = Path(os.environ.get("DETECTRON2_DATASETS", "datasets"), "coco")
    path = directory / "annotations" / "instances_val2017.json"
    if not path.is_file():
        pytest.skip("needs COCO in DETECTRON2_DATASETS")
    api, source = COCO(path), CocoOutliers(directory, "val2017", known=(), min_image_size=0)
    annotated = [api.imgToAnns[n] for n in api.imgs if api.imgToAnns[n]]
    for index, annotations in enumerate(annotated[:20]):
        expected = np.any([api.annToMask(annotation) for annotation in annotations], axis=0)
        np.testing.assert_array_equal(source[index].mask, expected)


def test_pasting_copies_only_the_scaled_object_to_any_position():
    mask = np.zeros((40, 40), np.uint8)
    mask[8:24, 4:12] = mask[16:24, 4:20] = 1
    outlier, corners = Outlier(np.dstack([50 + 150 * mask] * 3), mask), set()
    image, label = np.zeros((10, 9, 3), np.uint8), np.full((10, 9), IGNORE, np.uint8)
    for seed in range(50):
        pasted_image, pasted_label = outlier.paste(image, label, [0.5], np.random.default_rng(seed))
        top, left = np.argwhere(pasted_label == OUTLIER)[0]
        np.testing.assert_array_equal(
            pasted_label[top : top + 8, left : left + 8] == OUTLIER, mask[8:24:2, 4:20:2]
        )
        np.testing.assert_array_equal(pasted_image[..., 0], 200 * (pasted_label == OUTLIER))
        corners.add((top, left))
    assert corners == set(np.ndindex(3, 2))
    assert not image.any() and OUTLIER not in label


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 49), st.integers(0, 69)), min_size=1, max_size=4),
    st.tuples(st.integers(1, 80), st.integers(1, 80)),
    st.floats(0.01, 3),
)
def test_no_object_is_too_large_or_too_thin(pixels, size, scale):
    mask = np.zeros((50, 70), np.uint8)
    mask[tuple(np.transpose(pixels))] = 1
    outlier = Outlier(np.zeros((50, 70, 3), np.uint8), mask)
    blank = np.zeros((*size, 3), np.uint8), np.zeros(size, np.uint8)
    assert OUTLIER in outlier.paste(*blank, [scale], np.random.default_rng(0))[1]
    image, label = outlier.get_context(size)
    assert OUTLIER in label and image.shape[:2] == label.shape
    assert label.shape[0] <= min(50, size[0]) and label.shape[1] <= min(70, size[1])


def test_a_pasted_dataset_is_repeatable_and_keeps_the_rest():
    plain = NoiseDataset()
    pasted, repeated, other = (PastedDataset(plain, ShapeOutliers(), seed, [0.1]) for seed in (0, 0, 1))
    assert (
        pasted.has_anomalies
        and pasted.classes == plain.classes
        and pasted.get_test_size((1, 1), 7) == (7, 14)
    )
    masks = set()
    for record in pasted.records:
        image, label = pasted.read(record)
        is_original = label != OUTLIER
        np.testing.assert_array_equal(image, repeated.read(record)[0])
        np.testing.assert_array_equal(label[is_original], plain.read(record)[1][is_original])
        assert not is_original.all() and not np.array_equal(label, other.read(record)[1])
        masks.add(is_original.tobytes())
    assert len(masks) == len(pasted.records)
