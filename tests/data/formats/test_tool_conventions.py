"""Conventions of Label Studio, CVAT and Ultralytics that determine which label an image gets."""

import numpy as np
import pytest

from annotation_builders import (
    LABEL_STUDIO_INFO,
    make_coco_document,
    make_exif,
    read_first_label,
    write_file,
    write_polygons,
)
from dataset_builders import make_palette_label, make_random_image, save_image
from geco import check
from geco.data import open_dataset
from geco.errors import GeCoError

SIZE = (40, 60)
SQUARE = np.array([[10, 10], [20, 10], [20, 20], [10, 20]])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_label_studio_polygons_refer_to_the_upright_image(tmp_path, orientation):
    exif = make_exif(orientation)
    fractions = np.array([[0.1, 0.2], [0.4, 0.2], [0.4, 0.7], [0.1, 0.7]])
    document = make_coco_document([[(fractions * SIZE[::-1]).ravel().tolist()]], SIZE)
    write_file(tmp_path / "coco/result.json", document | LABEL_STUDIO_INFO)
    write_file(tmp_path / "yolo/notes.json", {"categories": document["categories"]} | LABEL_STUDIO_INFO)
    write_file(tmp_path / "yolo/classes.txt", "crack")
    write_file(tmp_path / "yolo/labels/a.txt", " ".join(map(str, [1, *fractions.flat])))
    height, width = SIZE if orientation < 5 else SIZE[::-1]
    expected = np.zeros((height, width), bool)
    expected[height * 2 // 10 : height * 7 // 10, width // 10 : width * 4 // 10] = True
    for root in (tmp_path / "coco", tmp_path / "yolo"):
        save_image(root / "images/a.png", make_random_image(*SIZE), exif=exif)
        np.testing.assert_array_equal(read_first_label(root) == "crack", expected)
        assert "notes" not in check(root)


def test_label_studio_boxes_are_in_upright_pixels(tmp_path):
    exif = make_exif(6)
    save_image(tmp_path / "images/a.png", make_random_image(*SIZE), exif=exif)
    document = make_coco_document([[SQUARE.ravel().tolist()], []], SIZE) | LABEL_STUDIO_INFO
    document["annotations"][1]["bbox"] = [30, 50, 5, 8]
    write_file(tmp_path / "result.json", document)
    is_ignored = read_first_label(tmp_path) == "ignored"
    assert is_ignored[50:58, 30:35].all() and is_ignored.sum() == 40


def write_label_studio_yolo(root, sky_id, road_id):
    save_image(root / "images/a.png", make_random_image(*SIZE))
    write_file(root / "labels/a.txt", f"{sky_id} 0 0 1 0 1 .5 0 .5\n{road_id} 0 .5 1 .5 1 1 0 1")
    write_file(root / "classes.txt", "sky\nroad")
    categories = [{"id": sky_id, "name": "sky"}, {"id": road_id, "name": "road"}]
    write_file(root / "notes.json", {"categories": categories} | LABEL_STUDIO_INFO)
    return root


@pytest.mark.parametrize("class_ids", [(1, 0), (7, 300)])
def test_label_studio_class_ids_follow_notes_json(tmp_path, class_ids):
    label = read_first_label(write_label_studio_yolo(tmp_path, *class_ids))
    assert (label[:20] == "sky").all() and (label[20:] == "road").all()


def test_a_repeated_label_studio_class_id_is_rejected(tmp_path):
    with pytest.raises(GeCoError, match=r"notes\.json: 'sky' and 'road' have the same id 1"):
        open_dataset(write_label_studio_yolo(tmp_path, 1, 1))


@pytest.mark.parametrize(
    ("section", "entry"),
    [("images", {"id": "1", "file_name": "b.png"}), ("categories", {"id": 1, "name": "rust"})],
)
def test_repeated_coco_ids_are_rejected(tmp_path, section, entry):
    for name in "ab":
        save_image(tmp_path / f"{name}.png", make_random_image(*SIZE))
    document = make_coco_document([[SQUARE.ravel().tolist()]], SIZE)
    document[section].append(entry)
    write_file(tmp_path / "merged.json", document)
    with pytest.raises(GeCoError, match=rf"merged\.json: .* in `{section}` have the same id 1"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("label_file", ["labels/b.txt", "labels/val/b.webp.txt", "images/b.webp.jpg.txt"])
def test_a_misnamed_yolo_label_is_rejected(tmp_path, label_file):
    write_polygons(tmp_path, "yolo", [SQUARE], SIZE)
    save_image(tmp_path / "images/b.webp.jpg", make_random_image(*SIZE))
    write_file(tmp_path / "labels/README.txt", "2 images")
    assert len(open_dataset(tmp_path).records) == 2
    write_file(tmp_path / label_file, "0 0 0 1 0 1 1")
    with pytest.raises(GeCoError, match=rf"{label_file}.*images/b\.webp\.jpg"):
        open_dataset(tmp_path)
    write_file(tmp_path / "labels/b.webp.txt", "")
    assert label_file in open_dataset(tmp_path).warnings[0]


def test_two_images_for_one_yolo_label_are_rejected(tmp_path):
    save_image(write_polygons(tmp_path, "yolo", [SQUARE], SIZE) / "images/a.jpg", make_random_image(*SIZE))
    with pytest.raises(GeCoError, match=r"a\.jpg and .*a\.png both match"):
        open_dataset(tmp_path)


def test_yolo_names_pair_across_unicode_normal_forms(tmp_path):
    write_polygons(tmp_path, "yolo", [SQUARE], SIZE)
    (tmp_path / "images/a.png").rename(tmp_path / "images/cafe\u0301.png")
    (tmp_path / "labels/a.txt").rename(tmp_path / "labels/caf\u00e9.txt")
    assert read_first_label(tmp_path)[15, 15] == "crack"


def write_subsets(root, subsets, image_path="images/{}/a.png", file_name="a.png"):
    """Write one image per subset, whose square is shifted by 10 pixels from that of the one before."""
    for index, subset in enumerate(subsets):
        save_image(root / image_path.format(subset), make_random_image(*SIZE))
        document = make_coco_document(
            [[(SQUARE + 10 * index).ravel().tolist()]], SIZE, file_name.format(subset)
        )
        write_file(root / f"annotations/instances_{subset}.json", document)
    return root


@pytest.mark.parametrize(
    ("subsets", "image_path", "file_name"),
    [
        (("day", "night"), "images/{}/a.png", "a.png"),
        (("train_day", "train_night"), "images/{}/a.png", "a.png"),
        (("day", "night"), "images/{}/clip/a.png", "clip/a.png"),
        (("day", "night"), "{}/a.png", "a.png"),
        (("day", "night"), "photos/{}/clip/a.png", "/mnt/{}/clip/a.png"),
    ],
)
def test_coco_subsets_may_repeat_file_names(tmp_path, subsets, image_path, file_name):
    dataset = open_dataset(write_subsets(tmp_path, subsets, image_path, file_name), "train")
    first_rows = {record.image: dataset.read_label(record).nonzero()[0].min() for record in dataset.records}
    assert first_rows == {tmp_path / image_path.format(subsets[index]): 10 + 10 * index for index in (0, 1)}


def test_a_cvat_subset_is_a_split_restricted_to_its_directory(tmp_path):
    write_subsets(tmp_path, ("day", "night"))
    assert [record.name for record in open_dataset(f"{tmp_path}:night").records] == ["images/night/a"]
    (tmp_path / "images/night/a.png").unlink()
    with pytest.raises(GeCoError, match=r"a\.png is not in .*night"):
        open_dataset(tmp_path)


def test_voc_labels_of_one_name_are_one_class(tmp_path):
    colors = {"Background": (10, 200, 30), "background": (0, 0, 0), "car": (9, 8, 7), "CAR": (1, 2, 3)}
    lines = [f"{name}:{','.join(map(str, color))}::" for name, color in colors.items()]
    write_file(tmp_path / "labelmap.txt", "\n".join(lines))
    save_image(tmp_path / "JPEGImages/a.jpg", make_random_image(1, 4))
    save_image(tmp_path / "SegmentationClass/a.png", np.uint8([list(colors.values())]))
    assert check(tmp_path)["pixels"] == {"background": 2, "car": 2}


def write_semantic_dataset(root, description, mask, mask_path="masks/{}/a.png"):
    for split in ("train", "val"):
        save_image(
            root / mask_path.replace("masks", "images").replace("gt", "images").format(split),
            make_random_image(1, 3),
        )
        save_image(root / mask_path.format(split), mask)
    write_file(root / "data.yaml", f"train: images/train\nval: images/val\n{description}")
    return root


IDS = np.uint8([[1, 0, 255]])
NAMES = "names: {0: field, 1: roof}\n"


@pytest.mark.parametrize(
    ("description", "mask", "mask_path"),
    [
        (NAMES + "masks_dir: masks", IDS, "masks/{}/a.png"),
        (NAMES + "masks_dir: ./gt/", IDS, "{}/gt/a.png"),
        (NAMES, make_palette_label(IDS), "masks/{}/a.png"),
        (NAMES, make_palette_label([[0, 1, 2]], np.repeat(IDS.T, 3, axis=1)), "masks/{}/a.png"),
        (
            NAMES + "label_mapping: {-1: ignore_label, 0: ignore_label, 7: 0}",
            np.uint8([[1, 7, 0]]),
            "masks/{}/a.png",
        ),
    ],
    ids=["declared", "other directory", "color palette", "gray palette", "label_mapping"],
)
def test_ultralytics_semantic_masks(tmp_path, description, mask, mask_path):
    write_semantic_dataset(tmp_path, description, mask, mask_path)
    assert read_first_label(f"{tmp_path}:val").tolist() == [["roof", "field", "ignored"]]
    assert check(tmp_path)["splits"] == {"train": 1, "val": 1}


def test_ultralytics_masks_follow_orientation_stored(tmp_path):
    exif = make_exif(3)
    save_image(
        write_semantic_dataset(tmp_path, NAMES, IDS) / "images/train/a.png",
        make_random_image(1, 3),
        exif=exif,
    )
    write_file(tmp_path / "dataset.yaml", "orientation: stored")
    assert read_first_label(tmp_path).tolist() == [["ignored", "field", "roof"]]


def test_ultralytics_masks_of_one_class_are_binary(tmp_path):
    write_semantic_dataset(tmp_path, "names: [roof]", IDS)
    assert read_first_label(tmp_path).tolist() == [["roof", "background", "ignored"]]


@pytest.mark.parametrize(
    ("description", "phrase"),
    [
        (NAMES + "masks_dir: gt", "`masks_dir` is 'gt'"),
        (NAMES + "label_mapping: {1: 5}", "`label_mapping` is invalid"),
        ("names: {0: field, 2: roof}", "add each to `names`"),
    ],
)
def test_invalid_ultralytics_descriptions_are_rejected(tmp_path, description, phrase):
    with pytest.raises(GeCoError, match=phrase):
        read_first_label(write_semantic_dataset(tmp_path, description, IDS))
