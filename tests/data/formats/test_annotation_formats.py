"""Reading COCO, LabelMe, YOLO and Pascal VOC exports."""

import base64
import io
import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from annotation_builders import make_exif
from dataset_builders import make_palette_label, make_random_image, save_image
from geco import check, evaluate, train
from geco.commands.check import check_dataset
from geco.data import open_dataset
from model_builders import make_micro_config
from run_builders import read_results_json, skip_plot_and_calibration

SIZE = (40, 60)
WALL, WINDOW = [5, 5, 55, 5, 55, 35, 5, 35], [20, 10, 30, 10, 30, 20, 20, 20]
ENCODERS = {
    "unix": lambda text: text.encode(),
    "windows": lambda text: (text + "\n\n").replace("\n", " \r\n").encode("utf-8-sig"),
}


def write_encoded(path, content, encoding="unix"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        ENCODERS[encoding](content if isinstance(content, str) else json.dumps(content, indent=1))
    )


def read_named_labels(name):
    """Return each label as an array of class names, by the stem of its image."""
    dataset = open_dataset(name)
    names = np.array([entry.name for entry in dataset.classes] + ["ignored"] * 256)
    return {record.image.stem: names[dataset.read(record)[1]] for record in dataset.records}


def get_first_problem(name):
    return check_dataset(name).problems[0]


def encode_base64_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def write_coco(
    root, annotations, file="_annotations.coco.json", file_name="a.png", image_path="a.png", encoding="unix"
):
    """Write one image with `annotations`. As in Roboflow, the parent category has the name of a child."""
    save_image(root / image_path, make_random_image(*SIZE, seed=len(str(root / image_path))))
    categories = [(0, "wall", "none"), (7, "window", "wall"), (3, "wall", "wall"), (9, "door", "wall")]
    document = {
        "images": [{"id": 5, "file_name": file_name, "height": SIZE[0], "width": SIZE[1]}],
        "categories": [
            dict(zip(("id", "name", "supercategory"), values, strict=True)) for values in categories
        ],
        "annotations": [
            {
                "id": number,
                "image_id": 5,
                "category_id": category,
                "segmentation": shape,
                "bbox": [2, 2, 4, 4],
            }
            for number, (category, shape) in enumerate(annotations, 100)
        ],
    }
    write_encoded(root / file, document, encoding)
    return root


def write_labelme(root, shapes, encoding="unix", **keys):
    entries = [
        {"label": label, "shape_type": kind, "points": points, **extra_keys}
        for label, kind, points, extra_keys in shapes
    ]
    document = {"shapes": entries, "imagePath": "a.png", "imageHeight": SIZE[0], "imageWidth": SIZE[1]}
    write_encoded(root / "a.json", document | keys, encoding)
    return root


def write_yolo(
    root, description="train: ../train/images\nval: ../valid/images\nnames: [wall, window]", encoding="unix"
):
    inclusive = [0, 0, 1, 0, 1, 1, 0, 1]  # YOLO's vertices are pixels of the shape
    lines = [
        " ".join(map(str, [kind, *(np.subtract(shape, inclusive) / (SIZE[::-1] * 4))]))
        for kind, shape in ((1, WINDOW), (0, WALL))
    ]
    for seed, name in enumerate(
        ["train/images/a", "train/images/empty", "train/images/none", "valid/images/b"]
    ):
        save_image(root / f"{name}.png", make_random_image(*SIZE, seed=seed))
    for name, text in (
        ("train/labels/a", "\n".join(lines)),
        ("train/labels/empty", ""),
        ("valid/labels/b", lines[0]),
    ):
        write_encoded(root / f"{name}.txt", text, encoding)
    write_encoded(root / "data.yaml", description, encoding)
    return root


def assert_window_in_wall(label):
    expected = np.full(SIZE, "background")
    expected[5:35, 5:55], expected[10:20, 20:30] = "wall", "window"
    np.testing.assert_array_equal(label, expected)


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize("order", [1, -1])
def test_the_smaller_shape_is_on_top(tmp_path, order, encoding):
    write_coco(tmp_path, [(7, [WINDOW]), (3, [WALL])][::order], encoding=encoding)
    assert [entry.name for entry in open_dataset(tmp_path).classes] == [
        "background",
        "wall",
        "window",
        "door",
    ]
    assert_window_in_wall(read_named_labels(tmp_path)["a"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", ["polygons", "compressed", "counts"])
def test_coco_masks_match_pycocotools(tmp_path, form, seed):
    polygons = np.random.default_rng(seed).uniform(-5, 65, (2, 10)).round(1).tolist()
    code = rle.merge(rle.frPyObjects(polygons, *SIZE))
    mask = rle.decode(code)
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=2))
    shape = {
        "polygons": [*polygons, [1, 1, 2, 2]],
        "compressed": code | {"counts": code["counts"].decode()},
        "counts": code | {"counts": np.diff(edges, prepend=0).tolist()},
    }[form]
    np.testing.assert_array_equal(read_named_labels(write_coco(tmp_path, [(9, shape)]))["a"] == "door", mask)


@pytest.mark.parametrize(
    ("file", "file_name", "image_path"),
    [
        ("annotations/instances_default.json", "a.png", "images/default/a.png"),
        ("annotations/instances_val2017.json", "a.png", "val2017/a.png"),
        ("result.json", "images\\a.png", "images/a.png"),
        ("result.json", "../../label-studio/media/upload/1/a.png", "images/a.png"),
        ("result.json", "/data/local-files/?d=my%20walls%2Fa.png", "images/a.png"),
        ("walls.json", "C:\\Users\\me\\A.PNG", "photos/a.png"),
    ],
)
def test_coco_image_paths_of_several_tools_are_resolved(tmp_path, file, file_name, image_path):
    write_coco(tmp_path, [(7, [WINDOW]), (3, [WALL])], file, file_name, image_path)
    assert_window_in_wall(read_named_labels(tmp_path)["a"])
    assert_window_in_wall(read_named_labels(tmp_path / file)["a"])


def test_equal_file_names_are_resolved_by_split(tmp_path):
    for split, shape in (("Train", WALL), ("Validation", WINDOW)):
        write_coco(
            tmp_path,
            [(3, [shape])],
            f"annotations/instances_{split}.json",
            image_path=f"images/{split}/a.png",
        )
    (record,) = open_dataset(f"{tmp_path}:val").records
    assert record.name == "images/Validation/a" and check(tmp_path)["splits"] == {"Train": 1, "Validation": 1}


@pytest.mark.parametrize("tool", ["coco", "labelme"])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_images_outside_the_dataset_require_a_declared_directory(tmp_path, tool, is_absolute):
    file_name = str(tmp_path / "photos/a.png") if is_absolute else "..\\photos\\a.png"
    root = write_coco(tmp_path / "set", [(3, [WALL])], file_name=file_name, image_path="../photos/a.png")
    if tool == "labelme":
        (root / "_annotations.coco.json").unlink()
        write_labelme(
            root, [("wall", "polygon", np.reshape(WALL, (-1, 2)).tolist(), {})], imagePath=file_name
        )
    assert "is not in" in get_first_problem(root) and not check(root)["images"]
    write_encoded(root / "dataset.yaml", "images: ../photos")
    assert check(root)["pixels"]["wall"] and not check(root)["problems"]


@pytest.mark.parametrize(
    ("annotation", "phrase"),
    [
        ((3, []), "only bounding boxes"),
        ((4, [WALL]), "annotation 100 has the category 4"),
        ((3, [[*WALL, 1]]), "annotation 100 of a.png"),
        ((3, [[1e12, *WALL[1:]]]), "far outside"),
        ((3, {"size": [4, 6], "counts": [24]}), "its mask has the size [4, 6]"),
        ((3, {"size": SIZE, "counts": [10, 10]}), "do not add up"),
        ((3, {"size": SIZE, "counts": "0ooo1"}), "annotation 100 of a.png"),
    ],
)
def test_an_invalid_coco_annotation_is_reported(tmp_path, annotation, phrase):
    assert phrase in get_first_problem(write_coco(tmp_path, [annotation]))


def test_a_box_among_polygons_is_ignored(tmp_path):
    label = read_named_labels(write_coco(tmp_path, [(3, [WALL]), (7, [])]))["a"]
    assert (label[2:6, 2:6] == "ignored").all() and (label == "ignored").sum() == 16
    assert "1 objects have a box" in check(tmp_path)["notes"][0]


def test_shapes_in_stored_coordinates_follow_the_exif_orientation(tmp_path):
    upright = read_named_labels(write_coco(tmp_path, [(7, [WINDOW])]))["a"]
    exif = make_exif(6)
    save_image(tmp_path / "a.png", make_random_image(*SIZE), exif=exif)
    np.testing.assert_array_equal(read_named_labels(tmp_path)["a"], np.rot90(upright, -1))
    save_image(tmp_path / "a.png", make_random_image(20, 30))
    assert "was labeled at 60×40" in get_first_problem(tmp_path)


def test_coco_parsing_memory_is_proportional_to_the_file_size(tmp_path):
    polygons = np.random.default_rng(0).uniform(0, 40, (1000, 1, 80)).round(2).tolist()
    file = write_coco(tmp_path, [(3, parts) for parts in polygons]) / "_annotations.coco.json"
    file.write_text(json.dumps(json.loads(file.read_text())))
    tracemalloc.start()
    open_dataset(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4.5 * file.stat().st_size


@pytest.mark.parametrize(
    ("kind", "points", "extra_keys", "inside", "area"),
    [
        ("polygon", [[10, 10], [30, 10], [10, 30]], {}, (12, 12), 231),
        ("rectangle", [[30, 20], [10, 11]], {}, (15, 15), 21 * 10),
        ("circle", [[30, 20], [30, 30]], {}, (20, 30), np.pi * 10.5**2),
        ("line", [[10, 20], [50, 20]], {}, (20, 30), 41 * 10),
        ("linestrip", [[10, 20], [30, 20], [50, 20]], {}, (20, 45), 41 * 10),
        ("point", [[30, 20]], {}, (20, 30), np.pi * 5.5**2),
        ("mask", [[7, 3], [11, 7]], {"mask": encode_base64_png(np.eye(5, dtype=np.uint8))}, (7, 11), 5),
    ],
)
def test_labelme_shape_types_are_rasterized(tmp_path, kind, points, extra_keys, inside, area):
    save_image(tmp_path / "a.png", make_random_image(*SIZE))
    label = read_named_labels(write_labelme(tmp_path, [("thing", kind, points, extra_keys)]))["a"] == "thing"
    assert label[inside] and label.sum() == pytest.approx(area, rel=0.03)


@pytest.mark.parametrize("encoding", ENCODERS)
def test_labelme_reads_an_embedded_image_and_reserved_labels(tmp_path, encoding):
    boxes = {"façade": [0, 0, 50, 30], "__ignore__": [0, 0, 9, 9], "_background_": [20, 20, 24, 24]}
    shapes = [(name, "rectangle", [box[:2], box[2:]], {}) for name, box in boxes.items()]
    write_labelme(
        tmp_path,
        shapes,
        encoding,
        imagePath="D:\\gone\\x.jpg",
        imageData=encode_base64_png(make_random_image(*SIZE)),
    )
    dataset = open_dataset(tmp_path)
    np.testing.assert_array_equal(dataset.read(dataset.records[0])[0], make_random_image(*SIZE))
    report = check(tmp_path)
    assert report["pixels"]["façade"] == 51 * 31 - 125 and report["ignored"] == 100 and not report["problems"]


def test_an_ambiguous_labelme_image_path_is_an_error_only_without_an_embedded_image(tmp_path):
    for directory in ("day", "night"):
        save_image(tmp_path / directory / "a.png", make_random_image(*SIZE, seed=1))
    shapes = [("crack", "point", [[9, 9]], {})]
    assert "could be any of" in get_first_problem(write_labelme(tmp_path, shapes))
    embedded_image = make_random_image(*SIZE, seed=2)
    dataset = open_dataset(write_labelme(tmp_path, shapes, imageData=encode_base64_png(embedded_image)))
    np.testing.assert_array_equal(dataset.read(dataset.records[0])[0], embedded_image)


def test_labelme_reports_an_invalid_shape_and_an_unlabeled_image(tmp_path):
    for name in "ab":
        save_image(tmp_path / f"{name}.png", make_random_image(*SIZE))
    report = check(write_labelme(tmp_path, [("crack", "polygon", [[1, 1], [2, 2]], {})]))
    assert "a.json: shape 1 (crack)" in report["problems"][0] and "b.png" in report["notes"][0]


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize(
    "description",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\nnames: [wall, window]",
        "path: /drive/set\ntrain: /drive/set/train/images\nval: val/images\nnames:\n  0: wall\n  1: window",
        "train: C:\\me\\set\\train\\images\nval: C:\\me\\set\\valid\\images\nnames: [wall, window]",
        "names: [wall, window]",
    ],
)
def test_yolo_split_paths_are_resolved(tmp_path, description, encoding):
    labels = read_named_labels(f"{write_yolo(tmp_path, description, encoding)}:train")
    assert labels.keys() == {"a", "empty", "none"} and (labels["empty"] == labels["none"]).all()
    assert_window_in_wall(labels["a"])
    assert (
        read_named_labels(f"{tmp_path}:valid").keys() == read_named_labels(tmp_path / "valid").keys() == {"b"}
    )


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("2 0 0 1 0 1 1", "class 2 has no name"),
        ("0 0 0 60 0 60 40", "from 0 to 1"),
        ("0 0 0 1 0 1", "5 numbers"),
        ("0 0 0 1 0 1 0,5", "0,5"),
    ],
)
def test_an_invalid_yolo_line_is_reported(tmp_path, line, phrase):
    write_encoded(write_yolo(tmp_path) / "train/labels/empty.txt", f"\n{line}")
    assert "empty.txt, line 2" in get_first_problem(tmp_path) and phrase in get_first_problem(tmp_path)


def test_a_dataset_of_only_boxes_is_rejected(tmp_path):
    for path in write_yolo(tmp_path / "yolo").glob("*/labels/*.txt"):
        write_encoded(path, "0 0.5 0.5 0.2 0.2")
    save_image(tmp_path / "voc/JPEGImages/a.jpg", make_random_image())
    write_encoded(tmp_path / "voc/Annotations/a.xml", "<annotation/>")
    assert all("only bounding boxes" in get_first_problem(tmp_path / name) for name in ("yolo", "voc"))


VALUES = np.array([[0, 1, 2, 255]], np.uint8)


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize(
    ("file", "text", "mask", "names"),
    [
        (None, "", make_palette_label(VALUES), ["aeroplane", "bicycle"]),
        (
            None,
            "",
            np.uint8([[[0, 0, 0], [128, 0, 0], [0, 128, 0], [224, 224, 192]]]),
            ["aeroplane", "bicycle"],
        ),
        (
            "class_names.txt",
            "_background_\ncat\ntv/monitor",
            make_palette_label(VALUES),
            ["cat", "tv/monitor"],
        ),
        (
            "labelmap.txt",
            "# label:color_rgb:parts:actions\nbackground:0,0,0::\nsign: stop:9,8,7::\ndog:1,2,3::",
            np.uint8([[[0, 0, 0], [1, 2, 3], [9, 8, 7], [224, 224, 192]]]),
            ["dog", "sign: stop"],
        ),
    ],
)
def test_voc_variants_are_read(tmp_path, file, text, mask, names, encoding):
    root = tmp_path / "VOCdevkit/VOC2012"
    for seed, name in enumerate(("a.1", "b", "for detection")):
        save_image(root / f"JPEGImages/{name}.jpg", make_random_image(1, 4, seed))
    for name, split in (("a.1", "train"), ("b", "val")):
        save_image(root / f"SegmentationClass/{name}.png", mask)
        write_encoded(root / f"ImageSets/Segmentation/{split}.txt", name, encoding)
    if file:
        write_encoded(root / file, text, encoding)
    assert read_named_labels(f"{tmp_path}:train")["a.1"].tolist() == [["background", *names, "ignored"]]
    assert check(tmp_path)["splits"] == {"train": 1, "val": 1}


def test_an_export_trains_on_one_split_and_is_tested_on_the_other(tmp_path, caplog):
    data, run = str(write_yolo(tmp_path / "walls")), tmp_path / "run"
    with skip_plot_and_calibration():
        train(make_micro_config(SOLVER__MAX_ITER=1), train=data, output=run)
        train(output=run, resume=True)
    assert "on 3 images" in caplog.text and list(read_results_json(run)) == [f"{data}:val"]
    assert (
        evaluate(run / "model_final.pth", data)[data]["IoU"] == read_results_json(run)[f"{data}:val"]["IoU"]
    )
