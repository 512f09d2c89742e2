"""Pascal VOC's segmentation layout, including the variants of CVAT and LabelMe."""

from pathlib import Path

from geco.data.dataset import MAX_CLASSES, SemanticClass, normalize_class_name
from geco.data.decoding.labels import LabelTable
from geco.data.formats.image_index import pair_masks
from geco.data.formats.shape_dataset import BACKGROUND
from geco.data.sources.file_dataset import FileDataset
from geco.data.sources.listing import list_files
from geco.data.sources.splits import read_split_lists, split_by_directory
from geco.errors import GeCoError
from geco.utils.io import read_lines
from geco.utils.label_values import IGNORE, Color

# Older LabelMe releases write PNG files to the first, and NumPy arrays to the second.
MASK_DIRECTORIES = ("SegmentationClassPNG", "SegmentationClass")
_PASCAL_CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train"),
    "tvmonitor",
)


def open_voc(name: str, mask_directory: Path, image_directory: Path | None = None) -> FileDataset:
    root = mask_directory.parent
    classes, table = _read_classes(root)
    if not (image_directory := image_directory or root / "JPEGImages").is_dir():
        raise GeCoError(
            f"{root} has masks but no JPEGImages/. Export again with the images, or name their directory in "
            "a dataset.yaml, as in `images: ../photos`."
        )
    images, masks = list_files(image_directory), list_files(mask_directory)
    # Pascal's images serve several tasks, and CVAT writes no mask for an unlabeled image.
    records, problems, warnings = pair_masks(images, masks, mask_directory)
    splits = read_split_lists(root, records, images.keys() - masks.keys()) or split_by_directory(records)
    return FileDataset(
        name, classes, records, table=table, splits=splits, problems=problems, warnings=warnings
    )


def _read_classes(root: Path) -> tuple[tuple[SemanticClass, ...], LabelTable]:
    has_colors = (root / "labelmap.txt").is_file()
    path = root / ("labelmap.txt" if has_colors else "class_names.txt")
    lines = read_lines(path) if path.is_file() else list(enumerate(_PASCAL_CLASSES))
    lines = [(number, line) for number, line in lines if line != "__ignore__" and not line.startswith("#")]
    classes: list[SemanticClass] = []
    values: dict[int, int] = {}
    colors: dict[Color, int] = {}
    indices: dict[str, int] = {}  # by normalized name: CVAT adds `background` beside a user's `Background`
    for value, (number, line) in enumerate(lines):
        location = f"{path}, line {number}"
        # CVAT's lines are `name:red,green,blue:parts:actions`.
        name, color_text, *_ = [*line.rsplit(":", 3), ""] if has_colors else (line, "")
        color = _parse_color(color_text, location) if color_text.strip() else _compute_pascal_color(value)
        key = normalize_class_name(name).strip()
        index = IGNORE if key in ("ignored", "void") else indices.setdefault(key, len(classes))
        if index == MAX_CLASSES:
            raise GeCoError(f"{location}: {name} exceeds the limit of {MAX_CLASSES} classes. Merge some.")
        if index == len(classes):
            classes.append(SemanticClass(BACKGROUND if key == BACKGROUND else name.strip(), color))
        if colors.setdefault(color, index) != index:
            raise GeCoError(f"{location}: an earlier class has the color {color} too. Assign another.")
        values[value] = index
    return tuple(classes), LabelTable(
        {255: IGNORE} | values,
        {_compute_pascal_color(255): IGNORE} | colors,
        gray_is_value=False,
        has_declared_colors=has_colors,
        remedy=f"List every class in {path}, in the order of their values.",
        background=indices.get(BACKGROUND),
    )


def _parse_color(text: str, location: str) -> Color:
    channels = [int(part) for part in text.split(",") if part.strip().isdecimal()]
    if len(channels) != 3 or max(channels) > 255:
        raise GeCoError(f"{location}: {text!r} is not a color. Write a line such as `car:128,0,0::`.")
    return channels[0], channels[1], channels[2]


def _compute_pascal_color(value: int) -> Color:
    """Return Pascal's color for `value`, whose bit 3i + c becomes bit 7 - i of channel c."""
    red, green, blue = (sum((value >> (3 * i + c) & 1) << (7 - i) for i in range(3)) for c in range(3))
    return red, green, blue
