"""LabelMe's JSON: one file of shapes per image, which are rasterized as LabelMe's converter does it."""

import base64
import io
import math
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from geco.data.dataset import Record
from geco.data.decoding.image_file import ImageFile
from geco.data.decoding.images import decode_masked_image, open_image
from geco.data.formats import rasterization
from geco.data.formats.image_index import ImageIndex, get_unpaired_warnings
from geco.data.formats.shape_dataset import ShapeDataset, build_classes
from geco.data.sources.splits import split_by_directory
from geco.errors import GeCoError
from geco.utils.io import read_json
from geco.utils.sizes import Size

_LINE_WIDTH, _POINT_RADIUS = 10, 5
_POLYGON_TYPES = ("polygon", "oriented_rectangle", "rotation")


class Summary(NamedTuple):
    """What is kept in memory of a file, which may embed an entire image."""

    class_names: set[str]
    shape_types: set[str]
    image_path: str
    embeds_image: bool
    size: Size | None


def is_labelme(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("shapes"), list)


def summarize_document(path: Path, document: dict[str, Any]) -> Summary:
    for number, shape in enumerate(shapes := document["shapes"], 1):
        if not isinstance(shape, dict) or not str(shape.get("label") or "").strip():
            raise GeCoError(f"{path}: shape {number} has no label. Assign one in LabelMe, or delete it.")
    height, width = document.get("imageHeight"), document.get("imageWidth")
    return Summary(
        {str(shape["label"]) for shape in shapes},
        {str(shape.get("shape_type")) for shape in shapes},
        str(document.get("imagePath")),
        bool(document.get("imageData")),
        (height, width) if isinstance(height, int) and isinstance(width, int) else None,
    )


@dataclass(eq=False, repr=False, kw_only=True)
class LabelMeDataset(ShapeDataset):
    """If an image is only embedded, the record's image is the JSON file."""

    class_indices: Mapping[str, int]

    def open_image_file(self, record: Record) -> AbstractContextManager[ImageFile]:
        return _open_image(record.image)

    def read_image(self, path: Path) -> np.ndarray:
        with _open_image(path) as file:
            return decode_masked_image(file, self.intensity_mapping).pixels

    def rasterize_shapes(self, record: Record, size: Size) -> list[rasterization.Shape]:
        assert record.label is not None
        shapes, canvas = [], Image.new("L", size[::-1])
        for number, shape in enumerate(read_json(record.label)["shapes"], 1):
            try:
                shapes.append((self.class_indices[str(shape["label"])], _rasterize_shape(shape, canvas)))
            except (ValueError, TypeError, KeyError, OSError) as error:
                raise GeCoError(
                    f"{record.label}: shape {number} ({shape.get('label')}) is invalid: {error}. "
                    "Draw it again in LabelMe, or delete it."
                ) from error
        return shapes


def _open_image(path: Path) -> AbstractContextManager[ImageFile]:
    is_embedded = path.suffix.lower() == ".json"
    try:
        return open_image(path, base64.b64decode(read_json(path)["imageData"]) if is_embedded else None)
    except (ValueError, TypeError) as error:
        raise GeCoError(f"{path}: its `imageData` is not valid Base64. Put the image beside it.") from error


def _rasterize_shape(shape: Mapping[str, Any], canvas: Image.Image) -> rasterization.Runs:
    """Return the mask of `shape`. `canvas` is a zeroed buffer of the image size, and is zeroed again."""
    size = canvas.height, canvas.width
    kind, points = shape.get("shape_type") or "polygon", np.array(shape["points"], np.float64).reshape(-1, 2)
    rasterization.require_near_image(points, size)
    if kind in _POLYGON_TYPES and len(points) > rasterization.MAX_SCANLINE_VERTICES:
        return rasterization.rasterize_contour(points, size)  # differs from Pillow only on the outline
    draw, coordinates = ImageDraw.Draw(canvas), points.ravel().tolist()
    margin: float = _LINE_WIDTH  # the maximum distance of a drawn pixel from the bounding box of `points`
    if kind in _POLYGON_TYPES and len(points) >= 3:
        draw.polygon(coordinates, fill=1, outline=1)
    elif kind == "rectangle" and len(points) in (2, 4):  # the corners may be in any order
        draw.rectangle([*points.min(0), *points.max(0)], fill=1)
    elif (kind, len(points)) in (("circle", 2), ("point", 1)):
        radius = math.dist(*points) if kind == "circle" else _POINT_RADIUS
        draw.ellipse([*(points[0] - radius), *(points[0] + radius)], fill=1, outline=1)
        margin += radius
    elif kind in ("line", "linestrip") and len(points) >= 2:
        draw.line(coordinates, fill=1, width=_LINE_WIDTH)
    elif kind == "mask" and len(points) == 2:
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as patch:
            rasterization.require_near_image(np.array(patch.size), size)
            mask = np.atleast_3d(np.array(patch)).any(-1)
        left, top = points.min(0).astype(int).tolist()
        canvas.paste(Image.fromarray(mask.view(np.uint8)), (left, top))
        points = np.array([[left, top], [left + mask.shape[1], top + mask.shape[0]]])
    else:
        raise ValueError(f"it is a {kind} of {len(points)} points")
    box = rasterization.compute_bounding_box(points, size, margin)
    runs = rasterization.encode_crop(np.array(canvas.crop(box)), *box[:2], size)
    canvas.paste(0, box)
    if kind in _POLYGON_TYPES:
        runs = rasterization.add_outline_if_thin(runs, points, size)
    return runs if len(runs) or kind == "mask" else rasterization.rasterize_outline(points, size)


def open_labelme(name: str, summaries: Mapping[Path, Summary], image_index: ImageIndex) -> LabelMeDataset:
    class_names = sorted({class_name for summary in summaries.values() for class_name in summary.class_names})
    classes, class_indices = build_classes({class_name: class_name for class_name in class_names}, name)
    sizes, problems = {}, []
    images_by_stem = {path.with_suffix(""): path for path in image_index.names}
    for path, summary in summaries.items():
        # Files are often renamed in pairs, which leaves `imagePath` out of date.
        image = images_by_stem.get(Path(os.path.normpath(path)).with_suffix(""))
        try:
            image = image or image_index.find_image(summary.image_path, path.parent, path.parent.name)
        except GeCoError as error:
            if not summary.embeds_image:
                problems.append(f"{path}: {error}")
                continue
        stem = path.relative_to(image_index.directories[0]).with_suffix("").as_posix()
        sizes[Record(image_index.names[image] if image else stem, image or path, path)] = summary.size
    records = list(sizes)
    counts = Counter(record.image for record in records)
    problems += [f"{image} has {count} JSON files. Keep one." for image, count in counts.items() if count > 1]
    unlabeled = [path for path in image_index.names if path not in counts]
    warnings = get_unpaired_warnings(unlabeled, "images without a JSON file")
    if {kind for summary in summaries.values() for kind in summary.shape_types} == {"rectangle"}:
        warnings += ("All shapes are rectangles. If they are bounding boxes, the model will learn boxes.",)
    return LabelMeDataset(
        name,
        classes,
        records,
        splits=split_by_directory(records),
        problems=tuple(problems),
        warnings=warnings,
        annotated_sizes=sizes,
        class_indices=class_indices,
    )
