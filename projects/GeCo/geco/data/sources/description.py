"""Parsing and validating `dataset.yaml`."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, ValidationError, WrapValidator

from geco.config.validation import Bands, Document, IntensityRange, Text, validate_document
from geco.data.dataset import MAX_CLASSES, SemanticClass, normalize_class_name
from geco.data.decoding.intensity import IntensityMapping
from geco.data.decoding.labels import LabelTable
from geco.data.taxonomy.label_spaces import (
    CITYSCAPES_CLASSES,
    CITYSCAPES_VOID_COLORS,
    LABEL_IDS,
    TRAIN_IDS,
    generate_unused_colors,
)
from geco.errors import GeCoError
from geco.utils.io.plain_yaml import is_blank, read_yaml
from geco.utils.label_values import IGNORE, OUTLIER, Color

_PRESETS = {"cityscapes": TRAIN_IDS, "cityscapes_label_ids": LABEL_IDS}
_EXPORT_KEYS = {"images", "range", "bands", "orientation"}  # allowed beside an annotation export


def _set_requirement(requirement: str) -> WrapValidator:
    """Report any error of the annotated type as one `requirement`: the words that follow "must be"."""

    def validate_value(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(requirement) from None

    return WrapValidator(validate_value)


_AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value] if value else [])
_Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), _set_requirement("a name")]
_Value = Annotated[int, Field(ge=-(2**31), lt=2**32), _set_requirement("an integer of up to 32 bits")]
_Channel = Annotated[int, Field(ge=0, le=255)]
_Color = Annotated[tuple[_Channel, _Channel, _Channel], _set_requirement("[R, G, B], each from 0 to 255")]
_Code = Annotated[_Value | _Color, _set_requirement("a 32-bit integer, or [R, G, B], each from 0 to 255")]
_Directory = Annotated[Text, AfterValidator(lambda path: os.path.expanduser(path.replace("\\", "/")))]
_Suffix = Annotated[Text, AfterValidator(lambda suffix: suffix.lstrip("*"))]


class ReadOptions(Document):
    """Where a dataset's files are, and how its images are decoded. An empty value selects the default."""

    images: _Directory = ""
    labels: _Directory = ""
    image_suffix: _Suffix = ""
    label_suffix: _Suffix = ""
    range: IntensityRange = Field(default=[])
    bands: Bands = Field(default=[])
    orientation: Literal["shown", "stored"] | None = None  # of the image pixels that masks are aligned with

    @property
    def intensity_mapping(self) -> IntensityMapping:
        return IntensityMapping(tuple(self.range), tuple(self.bands))


class _DatasetDocument(ReadOptions):
    classes: Annotated[
        Literal["cityscapes", "cityscapes_label_ids"] | list[Any],
        BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value),
        _set_requirement(f"a list such as `[sky, road]`, or {' or '.join(_PRESETS)}"),
    ] = Field(default=[])
    ignore: Annotated[list[_Code], _AS_LIST] = Field(default=[])
    anomaly: Annotated[list[_Code], _AS_LIST] = Field(default=[])


class _ClassEntry(Document):
    name: _Name
    value: Annotated[list[_Value], Field(min_length=1), _AS_LIST]
    color: _Color | None = None
    includes: Annotated[list[_Name], _AS_LIST] = Field(default=[])
    mirror: _Name = ""


class Description(NamedTuple):
    classes: tuple[SemanticClass, ...]
    table: LabelTable
    read_options: ReadOptions


def parse_read_options(path: Path) -> ReadOptions | None:
    """Return the options in `path`, or None if it has a key that is not allowed beside an export."""
    document = _read_document(path)
    return document if document.model_fields_set <= _EXPORT_KEYS else None


def read_description(path: Path) -> Description:
    document = _read_document(path)
    if not document.classes and not document.anomaly:
        raise GeCoError(
            f"{path} declares neither `classes` nor `anomaly`. List the classes in the order of their values."
        )
    # A code is a label pixel's value or color. Its index is a class index, OUTLIER or IGNORE.
    assignments: list[tuple[int | Color, int]]
    indices: dict[int | Color, int] = {}
    if isinstance(document.classes, str):
        classes, values = CITYSCAPES_CLASSES, _PRESETS[document.classes].values
        assignments = [(value, index) for value, index in values.items() if index != IGNORE]
        assignments += [(entry.color, index) for index, entry in enumerate(classes)]
        indices |= dict.fromkeys(values, IGNORE) | dict.fromkeys(CITYSCAPES_VOID_COLORS, IGNORE)
    else:
        entries = _parse_class_entries(document.classes, path)
        colors = generate_unused_colors(entry.color for entry in entries if entry.color)
        classes = tuple(
            SemanticClass(entry.name, entry.color or next(colors), tuple(entry.includes), entry.mirror)
            for entry in entries
        )
        assignments = [(value, index) for index, entry in enumerate(entries) for value in entry.value]
        assignments += [(entry.color, index) for index, entry in enumerate(entries) if entry.color]
    gray_is_value = all(isinstance(code, int) for code, _ in assignments)
    assignments += [(code, OUTLIER) for code in document.anomaly]
    assignments += [(code, IGNORE) for code in document.ignore]
    indices |= _merge_assignments(assignments, classes, path)
    names = [normalize_class_name(entry.name) for entry in classes]
    table = LabelTable(
        values={255: IGNORE} | {code: index for code, index in indices.items() if isinstance(code, int)},
        colors={code: index for code, index in indices.items() if isinstance(code, tuple)},
        gray_is_value=gray_is_value,
        default_index=None if classes else 0,
        description_file=path,
        background=names.index("background") if "background" in names else None,
        declares_255=255 in indices,
    )
    return Description(classes, table, document)


def _read_document(path: Path) -> _DatasetDocument:
    if not isinstance(content := read_yaml(path), dict):
        raise GeCoError(f"{path} has no keys. Write, for example, `classes: [background, crack]`.")
    for key in content.keys() & _DatasetDocument.model_fields.keys():
        if not content[key] or is_blank(content[key]):
            del content[key]
    return validate_document(_DatasetDocument, content, path)


def _parse_class_entries(items: list[Any], path: Path) -> list[_ClassEntry]:
    if len(items) > MAX_CLASSES:
        raise GeCoError(
            f"{path} lists {len(items)} classes; the limit is {MAX_CLASSES}. Merge or ignore some."
        )
    entries = []
    for index, item in enumerate(items):
        fields = {"value": [index]} | (item if isinstance(item, dict) else {"name": item})
        entries.append(validate_document(_ClassEntry, fields, f"{path}, the class at index {index}"))
    _require_unique((entry.name for entry in entries), "names two classes", path)
    included_names = (name for entry in entries for name in entry.includes)
    _require_unique(included_names, "is listed twice under `includes`", path)
    mirrors = {normalize_class_name(entry.name): normalize_class_name(entry.mirror) for entry in entries}
    partners: dict[str, str] = {}
    for name, mirror in ((name, mirror) for name, mirror in mirrors.items() if mirror):
        if mirror not in mirrors:
            raise GeCoError(f"{path}: the `mirror` of {name!r} is {mirror!r}. Name a class, or {name!r}.")
        if partners.setdefault(name, mirror) != mirror or partners.setdefault(mirror, name) != name:
            raise GeCoError(f"{path}: {name!r} or {mirror!r} has two mirror classes. Declare them in pairs.")
    return entries


def _require_unique(names: Iterable[str], reason: str, path: Path) -> None:
    for name, count in Counter(map(normalize_class_name, names)).items():
        if count > 1:
            raise GeCoError(f"{path}: {name!r} {reason}, ignoring letter case, `_` and `-`. Keep one.")


def _merge_assignments(
    assignments: list[tuple[int | Color, int]], classes: tuple[SemanticClass, ...], path: Path
) -> dict[int | Color, int]:
    """Return the index of each code, or raise if a code has two."""
    owners = {IGNORE: "`ignore`", OUTLIER: "`anomaly`"}
    owners |= {index: f"the class {entry.name!r}" for index, entry in enumerate(classes)}
    indices: dict[int | Color, int] = {}
    for code, index in assignments:
        if indices.setdefault(code, index) != index:
            subject = f"value {code}" if isinstance(code, int) else f"color {list(code)}"
            raise GeCoError(
                f"{path}: the {subject} belongs to both {owners[indices[code]]} and {owners[index]}. "
                "Keep one. A class without `value` has its index as its value, and a color in a list needs "
                "nested brackets: `[[0, 0, 0]]`."
            )
    return indices
