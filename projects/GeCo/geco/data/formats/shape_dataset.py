"""Datasets whose labels are shapes, which are rasterized on every read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from geco.data.dataset import MAX_CLASSES, Record, SemanticClass, normalize_class_name
from geco.data.decoding.image_file import ImageFile, apply_orientation
from geco.data.decoding.labels import LabelFileStats, LabelTable
from geco.data.formats.rasterization import Shape, paint_shapes
from geco.data.sources.file_dataset import FileDataset
from geco.data.taxonomy.label_spaces import generate_unused_colors
from geco.errors import GeCoError
from geco.utils.label_values import IGNORE
from geco.utils.sizes import Size

BACKGROUND = "background"  # also the normalized form of LabelMe's `_background_`


@dataclass(eq=False, repr=False, kw_only=True)
class ShapeDataset(FileDataset):
    """A record's label is the file that holds its shapes. Pixels outside all shapes are background."""

    table: LabelTable = field(default_factory=lambda: LabelTable({}))
    annotated_sizes: Mapping[Record, Size | None] = field(default_factory=dict)  # as the annotations record

    def rasterize_shapes(self, record: Record, size: Size) -> list[Shape]:
        raise NotImplementedError

    def read(self, record: Record) -> tuple[np.ndarray, np.ndarray]:
        """Return a label also for a record without a label file, which is all background."""
        return self.read_image(record.image), self.read_label(record)

    def decode_label(self, record: Record) -> tuple[np.ndarray, LabelFileStats]:
        with self.open_image_file(record) as file:
            is_stored = self._uses_stored_coordinates(record, file)
        size, orientation = (file.stored_size, file.orientation) if is_stored else (file.size, 1)
        label = paint_shapes(self.rasterize_shapes(record, size), size)
        return apply_orientation(label, orientation), LabelFileStats()

    def check_headers(self, record: Record) -> bool:
        with self.open_image_file(record) as file:
            file.require_complete()
            self._uses_stored_coordinates(record, file)
        return file.orientation != 1 and file.size == file.stored_size and not self.orientation

    def _uses_stored_coordinates(self, record: Record, file: ImageFile) -> bool:
        """Return whether the shapes refer to `file` before EXIF orientation. Raise if no size matches."""
        annotated_size = self.annotated_sizes.get(record)
        if annotated_size is None or annotated_size == file.size == file.stored_size:
            return self.orientation == "stored"
        if annotated_size not in (file.size, file.stored_size):
            raise GeCoError(
                f"{record.image} is {file.size[1]}×{file.size[0]}, but according to {record.label} it was "
                f"labeled at {annotated_size[1]}×{annotated_size[0]}. Use the image that was labeled."
            )
        return annotated_size != file.size


def build_classes[Id](
    names: Mapping[Id, str], origin: object, add_background: bool = True
) -> tuple[tuple[SemanticClass, ...], dict[Id, int]]:
    """Return one class per distinct name, after the background if `add_background`, and each id's index."""
    colors, class_indices = generate_unused_colors([]), {}
    classes = [SemanticClass(BACKGROUND, (0, 0, 0))] if add_background else []
    indices_by_key = {BACKGROUND: 0} if add_background else {}
    for class_id, name in names.items():
        key = normalize_class_name(name).strip()
        if key not in indices_by_key and name != "__ignore__":
            indices_by_key[key] = len(classes)
            classes.append(SemanticClass(name.strip(), next(colors)))
        class_indices[class_id] = IGNORE if name == "__ignore__" else indices_by_key[key]
    if len(classes) > MAX_CLASSES:
        raise GeCoError(f"{origin} has {len(classes)} classes; the limit is {MAX_CLASSES}. Merge some.")
    return tuple(classes), class_indices


def make_boxes_only_error(origin: object) -> GeCoError:
    return GeCoError(f"{origin} has only bounding boxes. Export polygons or masks for segmentation.")


def get_box_warnings(box_count: int) -> tuple[str, ...]:
    warning = f"{box_count:,} objects have a box but no outline. Losses and metrics ignore those boxes."
    return (warning,) if box_count else ()
