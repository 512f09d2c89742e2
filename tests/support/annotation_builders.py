"""Minimal annotation exports on disk."""

import json

import numpy as np
from PIL import ExifTags, Image

from dataset_builders import make_random_image, save_image
from geco.data import open_dataset

LABEL_STUDIO_INFO = {"info": {"contributor": "Label Studio"}}


def write_file(path, content):
    """Write `content` as text if it is a string, and otherwise as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def make_coco_document(segmentations, size, file_name="a.png"):
    return {
        "images": [{"id": 1, "file_name": file_name, "height": size[0], "width": size[1]}],
        "categories": [{"id": 1, "name": "crack"}],
        "annotations": [
            {"id": index, "image_id": 1, "category_id": 1, "segmentation": segmentation}
            for index, segmentation in enumerate(segmentations)
        ],
    }


def write_polygons(root, annotation_format, polygons, size):
    """Write one image of `size` with a `crack` for each (N, 2) polygon, and return `root`."""
    save_image(root / "images/a.png", make_random_image(*size))
    if annotation_format == "coco":
        segmentations = [[np.ravel(points).tolist()] for points in polygons]
        write_file(root / "result.json", make_coco_document(segmentations, size))
    elif annotation_format == "labelme":
        shapes = [{"label": "crack", "points": np.asarray(points).tolist()} for points in polygons]
        write_file(root / "images/a.json", {"shapes": shapes})
    else:
        rows = (" ".join(map("{:.6f}".format, np.divide(points, size[::-1]).flat)) for points in polygons)
        write_file(root / "labels/a.txt", "\n".join(f"0 {row}" for row in rows))
        write_file(root / "data.yaml", "names: [crack]")
    return root


def read_first_label(name):
    """Return the first label of the dataset as an array of class names."""
    dataset = open_dataset(name)
    class_names = np.array([entry.name for entry in dataset.classes] + ["ignored"] * 256)
    return class_names[dataset.read(dataset.records[0])[1]]
