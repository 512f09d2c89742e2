"""Each benchmark in its publisher's layout. The expected ids are written out here, raw id first."""

# The table of trees keeps each row on one line.
# ruff: noqa: E501

import os
import pickle

import cv2
import numpy as np
import pytest
import torch.nn.functional as F
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
from detectron2.evaluation import SemSegEvaluator

from dataset_builders import LABEL, make_palette_label, make_random_image, read_first_pair, save_image
from geco.commands.check import check_dataset
from geco.data import DATASET_NAMES, open_dataset, validate_dataset, validate_for_training
from geco.data.taxonomy.label_spaces import CITYSCAPES_LABEL_IDS
from geco.errors import GeCoError

REAL_ROOT = os.environ.get("DETECTRON2_DATASETS", "")


def parse_id_table(text):
    """Parse the class of raw ids 0, 1, 2, ..., where `-` is ignored and `!` an anomaly."""
    return {raw: int({"-": 255, "!": 254}.get(word, word)) for raw, word in enumerate(text.split())}


TRAIN_IDS = {n: n for n in range(19)} | {255: 255}
LABEL_IDS = parse_id_table("- - - - - - - 0 1 - - 2 3 4 - - - 5 - 6 7 8 9 10 11 12 13 14 15 - - 16 17 18")
SYNTHIA = parse_id_table("- 10 2 0 1 4 8 5 13 7 11 18 17 - - 6 9 12 14 15 16 3 -")
MAPILLARY_V1 = parse_id_table("""
    -  -  1  4  -  -  3  0  0  1
    0  1  -  0  0  1  -  2  - 11
   12 12 12  0  0  -  - 10  -  9
    8  -  -  -  -  -  -  -  -  -
    -  -  -  -  5  5  7  5  6  7
    7  - 18  - 15 13  - 17 16  -
    - 14  -  -  -  -""")
MAPILLARY_V2 = parse_id_table("""
    -  -  -  -  1  4  -  -  -  -
    -  -  3  0  0  1  -  0  0  1
    -  0  -  0  1  -  -  2  -  -
   11  - 12 12 12  0  0  0  0  0
    0  0  0  0  0  0  0  0  0  0
    0  0  0  0  0  0  0  0  0  -
    - 10  -  9  8  -  -  -  -  -
    -  -  -  -  -  -  -  -  -  -
    -  -  -  -  5  5  5  7  5  -
    6  6  6  6  6  6  7  7  7  7
    7  7  7  7  - 18  - 15 13  -
   17 16  -  - 14  -  -  -  -  -
    -  -  -  -""")
POC_NAVER = LABEL_IDS | dict.fromkeys(range(100, 125), 254) | {255: 255}
POC = POC_NAVER | {raw: 253 for raw in range(1, 34) if LABEL_IDS[raw] == 255}
ANOMALY = {0: 0, 1: 254, 255: 255}
POC_FRAME = "fog/val/GOPR0476/GOPR0476_frame_000761_rgb_anon"
POC_NAME = f"{POC_FRAME}_A-good-photo-of-a-cat_7"
LOST = "04_Maurener_Weg_8_000000_000030"

# The name, its directory, the image, the label and the expected ids, then files that must be skipped.
TREES = [
    ("gta5", "gta5", "images/00001.png", "labels/00001.png", LABEL_IDS | {34: 255}, "labels/00001_labelTrainIds.png"),
    ("cityscapes_val", "cityscapes", "leftImg8bit/val/bonn/bonn_0_1_leftImg8bit.png", "gtFine_trainvaltest/gtFine/val/bonn/bonn_0_1_gtFine_labelIds.png", LABEL_IDS, "gtFine_trainvaltest/gtFine/val/bonn/bonn_0_1_gtFine_color.png"),
    ("cityscapes_train", "cityscapes", "leftImg8bit/train/ulm/ulm_0_1_leftImg8bit.png", "gtFine/train/ulm/ulm_0_1_gtFine_labelIds.png", LABEL_IDS),
    ("bdd100k_val", "bdd100k", "seg/images/val/7d-f7.jpg", "seg/labels/val/7d-f7_train_id.png", TRAIN_IDS, "seg/color_labels/val/7d-f7_train_color.png"),
    ("bdd100k_train", "bdd100k/bdd100k", "images/10k/train/7d-f7.jpg", "labels/sem_seg/masks/train/7d-f7.png", TRAIN_IDS, "images/100k/train/00-00.jpg"),
    ("mapillary_train", "mapillary/training", "images/__C-a_Q.jpg", "labels/__C-a_Q.png", MAPILLARY_V1),
    ("mapillary_train", "mapillary/training", "images/-a.jpg", "v1.2/labels/-a.png", MAPILLARY_V1, "v2.0/labels/-a.png"),
    ("mapillary_train", "mapillary/training", "images/a.jpg", "v2.0/labels/a.png", MAPILLARY_V2),
    ("acdc_night_val", "acdc", "rgb_anon/night/val/G/G_frame_1_rgb_anon.png", "gt_trainval/gt/night/val/G/G_frame_1_gt_labelTrainIds.png", TRAIN_IDS, "rgb_anon/night/val_ref/G/G_frame_1_rgb_ref_anon.png", "gt_trainval/gt/night/val/G/G_frame_1_gt_labelIds.png", "rgb_anon/fog/val/G/G_frame_2_rgb_anon.png"),
    ("acdc_snow_train", "acdc", "rgb_anon/snow/train/G/G_frame_1_rgb_anon.png", "gt/snow/train/G/G_frame_1_gt_labelIds.png", LABEL_IDS),
    ("acdc_poc", "acdc_poc/POC_ACDC_VAL_RECONSTRUCTED", f"rgb_anon_trainvaltest/rgb_anon/{POC_NAME}.png", f"gt_trainval/gt/{POC_NAME}.png", POC, f"../POC_ACDC_VAL/gt_trainval/gt/{POC_NAME}.png"),
    ("acdc_poc_naver", "acdc_poc", f"rgb_anon_trainvaltest/rgb_anon/{POC_NAME}.png", f"gt_trainval/gt/{POC_NAME}.png", POC_NAVER),
    ("muad_train", "muad/train", "leftImg8bit/000002_leftImg8bit.png", "leftLabel/000002_leftLabel.png", TRAIN_IDS | {19: 255, 20: 255, 21: 255}),
    ("muad_test_ood", "muad/test_sets/test_OOD", "leftImg8bit/000002_leftImg8bit.png", "leftLabel/000002_leftLabel.png", TRAIN_IDS | {19: 254, 20: 254, 21: 255}),
    ("urbansyn", "urbansyn", "rgb/rgb_0001.png", "ss/ss_0001.png", TRAIN_IDS | {19: 255}, "ss_colour/ss_colour_0001.png"),
    ("road_anomaly", "RoadAnomaly/RoadAnomaly_jpg", "frames/cow_1.5.jpg", "frames/cow_1.5.labels/labels_semantic.png", parse_id_table("0 0 !"), "frames/cow_1.5.labels/labels_semantic_color.png"),
    ("road_anomaly", "RoadAnomaly", "images/0.jpg", "labels_masks/0.png", {0: 0, 2: 254}),
    ("smiyc_anomaly", "dataset_AnomalyTrack", "images/validation0000.jpg", "labels_masks/validation0000_labels_semantic.png", ANOMALY, "images/airplane0000.jpg", "labels_masks/validation0000_labels_semantic_color.png"),
    ("smiyc_obstacle", "smiyc_obstacle/dataset_ObstacleTrack", "images/validation_1.webp", "labels_masks/validation_1_labels_semantic.png", ANOMALY, "images/validation_19.webp", "labels_masks/validation_19_labels_semantic.png"),
    ("fishyscapes_lost_and_found", "fishyscapes_lost_and_found", f"leftImg8bit/test/04_Maurener_Weg_8/{LOST}_leftImg8bit.png", f"0000_{LOST}_labels.png", ANOMALY, "leftImg8bit/train/01/01_0_0_leftImg8bit.png"),
    ("fishyscapes_lost_and_found", "FS_LostFound_full", "images/0.png", "labels_masks/0.png", ANOMALY),
    ("bdd100k_val", "bdd100k", "10k/val/7d-f7.jpg", "labels/val/7d-f7_train_id.png", TRAIN_IDS, "color_labels/val/7d-f7_train_color.png", "100k/val/00-00.jpg"),
]  # fmt: skip


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    return tmp_path


def add_pair(directory, image, label, image_size=LABEL.shape):
    save_image(directory / image, make_random_image(*image_size))
    save_image(directory / label, LABEL + 7)


@pytest.mark.parametrize("tree", TREES, ids=lambda tree: tree[0])
def test_pairs_and_every_id(root, tree):
    name, directory, image, label, expected, *decoys = tree
    image = save_image(root / directory / image, make_random_image(1, len(expected)))
    raw = np.array([list(expected)], np.uint8)
    label = save_image(
        root / directory / label, make_palette_label(raw) if name.startswith(("gta", "mapillary")) else raw
    )
    for decoy in decoys:
        save_image(root / directory / decoy, make_random_image())
    dataset = pickle.loads(pickle.dumps(open_dataset(name)))
    assert [(record.image, record.label) for record in dataset.records] == [(image, label)]
    assert dataset.read(dataset.records[0])[1].tolist() == [list(expected.values())]
    assert dataset.has_anomalies == (254 in expected.values())
    validate_dataset(dataset)
    assert check_dataset(name).problems == []

    (sample,) = map(DatasetMapper(False, augmentations=[], image_format="RGB"), DatasetCatalog.get(name))
    replacements = {253: 255, 254: 255} if dataset.classes else {254: 1}
    assert sample["file_name"] == str(image)
    assert sample["sem_seg"].tolist() == [[replacements.get(value, value) for value in expected.values()]]
    evaluator = SemSegEvaluator(name, distributed=False)
    evaluator.reset()
    evaluator.process([sample], [{"sem_seg": F.one_hot(sample["sem_seg"] % 255).movedim(-1, 0)}])
    assert evaluator.evaluate()["sem_seg"]["mIoU"] == 100


def test_label_ids_invert_the_table():
    assert [LABEL_IDS[raw] for raw in CITYSCAPES_LABEL_IDS] == list(range(19))


def test_synthia_classes_are_in_the_red_of_16_bit_channels(root):
    directory = root / "synthia/RAND_CITYSCAPES"
    save_image(directory / "RGB/0000000.png", make_random_image(1, 23))
    (directory / "GT/LABELS").mkdir(parents=True)
    blue_green_red = np.array([[(0, 900, raw) for raw in SYNTHIA]], np.uint16)
    cv2.imwrite(str(directory / "GT/LABELS/0000000.png"), blue_green_red)
    assert read_first_pair("synthia")[1].tolist() == [list(SYNTHIA.values())]


@pytest.mark.parametrize("part", ["gt_trainval", "rgb_anon_trainvaltest"])
def test_acdc_poc_differences_wrap_around(root, part):
    frame, expected = make_random_image(seed=1), make_random_image(seed=2)
    directory = root / "acdc_poc/POC_ACDC_VAL"
    save_image(directory / f"{part}/gt/{POC_NAME}.png", LABEL * 93 + 7)
    difference = directory / f"rgb_anon_trainvaltest/rgb_anon/{POC_NAME}.npz"
    difference.parent.mkdir(parents=True)
    np.savez_compressed(difference, img=((expected.astype(int) - frame) % 256).astype(np.uint8))
    with pytest.raises(GeCoError, match=r"rgb_anon_trainvaltest\.zip"):
        validate_dataset(open_dataset("acdc_poc"))
    save_image(root / f"acdc/rgb_anon/{POC_FRAME}.png", frame)
    validate_dataset(open_dataset("acdc_poc"))
    np.testing.assert_array_equal(read_first_pair("acdc_poc")[0], expected)
    difference.write_bytes(difference.read_bytes()[:40])
    with pytest.raises(GeCoError, match="truncated"):
        validate_dataset(open_dataset("acdc_poc"))


def test_mapillary_is_tested_at_half_size(root):
    save_image(root / "mapillary/validation/images/a.jpg", make_random_image(8, 12))
    save_image(
        root / "mapillary/validation/labels/a.png",
        make_palette_label(np.kron(LABEL * 2 + 13, np.ones((2, 2)))),
    )
    image, label = read_first_pair("mapillary_val")
    assert image.shape == (4, 6, 3)
    np.testing.assert_array_equal(label, LABEL)


@pytest.mark.parametrize(
    ("tree", "size", "at_512", "at_1024"),
    [
        (TREES[1], (1024, 2048), (1024, 2048), (1024, 2048)),
        (TREES[3], (720, 1280), (720, 1280), (1024, 1820)),
        (TREES[5], (1224, 1632), (1024, 1365), (1024, 1365)),
        (TREES[8], (1080, 1920), (540, 960), (1080, 1920)),
        (TREES[10], (1080, 1920), None, None),
    ],
)
def test_published_test_sizes(root, tree, size, at_512, at_1024):
    name, directory, image, label, *_ = tree
    add_pair(root / directory, image, label)
    dataset = open_dataset(name)
    assert [dataset.get_test_size(size, window) for window in (512, 1024, 224)] == [at_512, at_1024, None]


def test_gta5_defects_are_left_out_and_counted(root, caplog):
    for number in (15188, 17705, *range(20800, 20862)):
        part = number % 2  # as if each archive had unzipped to a separate directory
        size = (5, 6) if 20801 <= number <= 20860 else LABEL.shape
        add_pair(
            root / "gta5", f"0{part}_images/images/{number}.png", f"0{part}_labels/labels/{number}.png", size
        )
    dataset = open_dataset("gta5")
    assert [record.name for record in dataset.records] == ["20800", "20861"]
    assert "Excluded 60 pairs" in caplog.text and "Excluded 2 blank" in caplog.text
    validate_for_training([dataset])
    save_image(dataset.records[1].image, make_random_image(5, 6))
    with pytest.raises(GeCoError, match=r"20861\.png is 6×5"):
        validate_for_training([dataset])


def test_bdd_defects_are_left_out_but_a_broken_copy_is_rejected(root, caplog):
    directory = root / "bdd100k/seg"
    add_pair(directory, "images/val/a.jpg", "labels/val/a_train_id.png")
    add_pair(directory, "images/val/b.jpg", "labels/val/c_train_id.png")
    add_pair(directory, "images/val/d.jpg", "labels/val/d_train_id.png", LABEL.shape[::-1])
    assert [record.name for record in open_dataset("bdd100k_val").records] == ["a"]
    assert "Excluded 2 unpaired files: b, c" in caplog.text and "landscape: d" in caplog.text
    for name in "efgh":
        save_image(directory / f"images/val/{name}.jpg", make_random_image())
    with pytest.raises(GeCoError, match="has no label"):
        open_dataset("bdd100k_val")


def test_a_value_that_the_publisher_does_not_use_is_rejected(root):
    save_image(root / "bdd100k/images/10k/val/a.jpg", make_random_image())
    save_image(root / "bdd100k/labels/sem_seg/masks/val/a.png", LABEL * 26)
    with pytest.raises(GeCoError, match=r"a\.png holds label values that no class has: 26"):
        validate_dataset(open_dataset("bdd100k_val"))


@pytest.mark.parametrize(
    ("name", "image", "server"),
    [
        ("cityscapes_test", "cityscapes/leftImg8bit/test/bonn/bonn_0_1_leftImg8bit.png", "cityscapes"),
        ("acdc_rain_test", "acdc/rgb_anon/rain/test/G/G_frame_1_rgb_anon.png", "acdc"),
    ],
)
def test_unlabeled_splits_name_their_server(root, name, image, server):
    add_pair(root, image, "cityscapes/gtFine/test/bonn/bonn_0_1_gtFine_labelIds.png")
    dataset = open_dataset(name)
    assert (dataset.server, dataset.has_labels, read_first_pair(name)[1]) == (server, False, None)
    validate_dataset(dataset)
    assert check_dataset(name).is_usable
    with pytest.raises(GeCoError, match="no labels"):
        validate_for_training([dataset])


@pytest.mark.parametrize("name", [name for name in DATASET_NAMES if not name.startswith("scenes")])
def test_a_missing_benchmark_says_where_it_looked_and_where_to_get_it(root, name):
    with pytest.raises(GeCoError, match=r"images in .*https://.*DETECTRON2_DATASETS") as error_info:
        open_dataset(name)
    assert str(root) in str(error_info.value)


def test_a_misspelled_name_gets_a_suggestion():
    with pytest.raises(GeCoError, match="Did you mean cityscapes_val"):
        open_dataset("cityscape_val")


def test_metadata():
    metadata = MetadataCatalog.get("gta5")
    assert (metadata.stuff_classes[13], metadata.stuff_colors[13], metadata.ignore_label) == (
        "car",
        (0, 0, 142),
        255,
    )


def test_generated_scenes_need_no_files():
    validate_for_training([open_dataset("scenes_train")])
    report = check_dataset("scenes_unknown").to_json()
    assert report["problems"] == [] and report["anomalous"] > 0
    assert len(DatasetCatalog.get("scenes_unknown")) == report["images"]


@pytest.mark.parametrize(
    ("name", "directory"), [("mapillary_val", "mapillary"), ("road_anomaly", "RoadAnomaly")]
)
def test_real_data(monkeypatch, name, directory):
    if not REAL_ROOT or not os.path.isdir(os.path.join(REAL_ROOT, directory)):
        pytest.skip(f"needs {directory} under DETECTRON2_DATASETS")
    monkeypatch.setenv("DETECTRON2_DATASETS", REAL_ROOT)
    validate_dataset(open_dataset(name))
    image, label = read_first_pair(name)
    assert image.shape == (*label.shape, 3) and len(np.unique(label)) > 1
