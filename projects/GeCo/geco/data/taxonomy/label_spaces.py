"""The Cityscapes classes, and the label values that encode them in each benchmark."""

import colorsys
from collections.abc import Iterable, Iterator
from itertools import count

from geco.data.dataset import SemanticClass
from geco.data.decoding.labels import LabelTable
from geco.utils.label_values import IGNORE, OUTLIER, Color

# Past the last class, so it is excluded from mIoU, but an inlier for the anomaly metrics.
UNSCORED_INLIER = OUTLIER - 1

# In the order of the train ids: name, color, Cityscapes labelId, SYNTHIA id, Mapillary v1 and v2.0 ids.
# The v1 column is the mapping of the paper's release; the v2.0 column transfers it by class name.
_STREET_CLASSES: tuple[tuple[str, Color, int, int, list[int], list[int]], ...] = (
    ("road", (128, 64, 128), 7, 3, [7, 8, 10, 13, 14, 23, 24], [13, 14, 17, 18, 21, 23, *range(35, 59)]),
    ("sidewalk", (244, 35, 232), 8, 4, [2, 9, 11, 15], [4, 15, 19, 24]),
    ("building", (70, 70, 70), 11, 2, [17], [27]),
    ("wall", (102, 102, 156), 12, 21, [6], [12]),
    ("fence", (190, 153, 153), 13, 5, [3], [5]),
    ("pole", (153, 153, 153), 17, 7, [44, 45, 47], [84, 85, 86, 88]),
    ("traffic light", (250, 170, 30), 19, 15, [48], [*range(90, 96)]),
    ("traffic sign", (220, 220, 0), 20, 9, [46, 49, 50], [87, *range(96, 104)]),
    ("vegetation", (107, 142, 35), 21, 6, [30], [64]),
    ("terrain", (152, 251, 152), 22, 16, [29], [63]),
    ("sky", (70, 130, 180), 23, 1, [27], [61]),
    ("person", (220, 20, 60), 24, 10, [19], [30]),
    ("rider", (255, 0, 0), 25, 17, [20, 21, 22], [32, 33, 34]),
    ("car", (0, 0, 142), 26, 8, [55], [108]),
    ("truck", (0, 0, 70), 27, 18, [61], [114]),
    ("bus", (0, 60, 100), 28, 19, [54], [107]),
    ("train", (0, 80, 100), 31, 20, [58], [111]),
    ("motorcycle", (0, 0, 230), 32, 12, [57], [110]),
    ("bicycle", (119, 11, 32), 33, 11, [52], [105]),
)
_NAMES, _COLORS, _LABEL_IDS, _SYNTHIA, _MAPILLARY_V1, _MAPILLARY_V2 = zip(*_STREET_CLASSES, strict=True)

CITYSCAPES_CLASSES = tuple(map(SemanticClass, _NAMES, _COLORS, strict=True))
CITYSCAPES_LABEL_IDS: tuple[int, ...] = _LABEL_IDS  # indexed by train id
CITYSCAPES_VOID_COLORS: tuple[Color, ...] = (
    (0, 0, 0),  # unlabeled, ego vehicle, rectification border, out of roi, static
    (111, 74, 0),  # dynamic
    (81, 0, 81),  # ground
    (250, 170, 160),  # parking
    (230, 150, 140),  # rail track
    (180, 165, 180),  # guard rail
    (150, 100, 100),  # bridge
    (150, 120, 90),  # tunnel
    (0, 0, 90),  # caravan
    (0, 0, 110),  # trailer
)


def _make_table(
    ids: Iterable[int | list[int]],
    void: Iterable[int] = (),
    anomaly: Iterable[int] = (),
    default_index: int | None = None,
) -> LabelTable:
    """Map each class's value or values in `ids` to its index. They take precedence over `void`."""
    values = dict.fromkeys([*void, 255], IGNORE) | dict.fromkeys(anomaly, OUTLIER)
    for index, class_ids in enumerate(ids):
        values |= dict.fromkeys(class_ids if isinstance(class_ids, list) else [class_ids], index)
    return LabelTable(values, default_index=default_index)


TRAIN_IDS = _make_table(range(19))
LABEL_IDS = _make_table(_LABEL_IDS, void=range(34))
MAPILLARY_V1_IDS = _make_table(_MAPILLARY_V1, void=range(66))
MAPILLARY_V2_IDS = _make_table(_MAPILLARY_V2, void=range(124))
# Rendered labels hold stray values that their publishers do not list.
GTA5_IDS = _make_table(_LABEL_IDS, default_index=IGNORE)
SYNTHIA_IDS = _make_table(_SYNTHIA, default_index=IGNORE)
URBANSYN_IDS = _make_table(range(19), default_index=IGNORE)

# A model trained on GTA5 or Cityscapes knows MUAD's classes 0 to 18, so only the other two are anomalies.
MUAD_IDS = _make_table(range(19), void=[19, 20, 21])
MUAD_OOD_IDS = _make_table(range(19), void=[21], anomaly=[19, 20])
# MultiShiftSeg counts the classes that Cityscapes does not evaluate as inliers; POC's authors as void.
ACDC_POC_IDS = LabelTable(
    dict.fromkeys(range(1, 34), UNSCORED_INLIER)
    | {**_make_table(_LABEL_IDS, void=[0], anomaly=range(34, 255)).values}
)
ACDC_POC_NAVER_IDS = _make_table(_LABEL_IDS, void=range(100), anomaly=range(100, 255))
ANOMALY_IDS = _make_table([0], anomaly=[1])
ROAD_ANOMALY_IDS = _make_table([[0, 1]], anomaly=[2])


def generate_unused_colors(used_colors: Iterable[Color]) -> Iterator[Color]:
    """Yield distinct display colors that are not in `used_colors`. Hues advance by the golden ratio."""
    used = set(used_colors)
    for step in count():
        hue, saturation, value = (0.58 + step * 0.618034) % 1, (0.75, 0.5)[step % 2], 0.95 - step % 3 * 0.2
        red, green, blue = (round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, saturation, value))
        if (red, green, blue) not in used:
            used.add((red, green, blue))
            yield red, green, blue
