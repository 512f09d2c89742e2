"""Generated street scenes: a clear source domain, and fog, night, rain and unknown objects to test on."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from geco.data.dataset import Dataset, Record, normalize_class_name
from geco.data.synthetic.canvas import Canvas, SceneClass
from geco.data.synthetic.shapes import TEST_FAMILIES
from geco.data.synthetic.street import draw_street
from geco.data.synthetic.weather import render_clear, render_fog, render_night, render_rain
from geco.data.taxonomy.label_spaces import CITYSCAPES_CLASSES

Weather = Callable[[Canvas, np.random.Generator], np.ndarray]

_CITYSCAPES = {normalize_class_name(entry.name): entry for entry in CITYSCAPES_CLASSES}
SCENE_CLASSES = tuple(_CITYSCAPES[normalize_class_name(member.name)] for member in SceneClass)


class SceneDataset(Dataset):
    """Streets rendered on demand, seeded by the dataset's and the record's name. No file exists."""

    def __init__(self, name: str, length: int, weather: Weather, has_anomalies: bool = False) -> None:
        records = [Record(f"{n:03d}", Path(name, f"{n:03d}.png"), None) for n in range(length)]
        super().__init__(name, SCENE_CLASSES, records, has_anomalies=has_anomalies)
        self._weather, self._seed = weather, zlib.crc32(name.encode())

    def read(self, record: Record) -> tuple[np.ndarray, np.ndarray]:
        index = int(record.name)
        rng = np.random.default_rng([self._seed, index])
        count = rng.integers(1, 3) if self.has_anomalies else 0
        canvas = draw_street(rng, [TEST_FAMILIES[(index + n) % len(TEST_FAMILIES)] for n in range(count)])
        return self._weather(canvas, rng), canvas.label


_BUILDERS = (
    partial(SceneDataset, "scenes_train", 400, render_clear),
    partial(SceneDataset, "scenes_clear", 16, render_clear),
    partial(SceneDataset, "scenes_fog", 16, render_fog),
    partial(SceneDataset, "scenes_night", 16, render_night),
    partial(SceneDataset, "scenes_rain", 16, render_rain),
    partial(SceneDataset, "scenes_unknown", 16, render_clear, has_anomalies=True),
)
SCENE_DATASETS: dict[str, Callable[[], Dataset]] = {build.args[0]: build for build in _BUILDERS}
