"""Writing the submission archives for the Cityscapes and ACDC test servers."""

import io
import logging
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from PIL import Image

from geco.data import Dataset
from geco.data.taxonomy.label_spaces import CITYSCAPES_LABEL_IDS
from geco.evaluation.predictions import Sample, get_predicted_labels, match_classes
from geco.utils.io import OutputManifest
from geco.utils.label_values import IGNORE

logger = logging.getLogger(__name__)


class _Server(NamedTuple):
    values: tuple[int, ...]  # the expected value for each train id, and last for any other class
    prefix: str  # of the archive's members
    image_count: int
    is_cumulative: bool  # several datasets form one upload, as ACDC's four conditions do


_SERVERS = {
    "cityscapes": _Server((*CITYSCAPES_LABEL_IDS, 0), "", 1525, is_cumulative=False),
    "acdc": _Server((*range(len(CITYSCAPES_LABEL_IDS)), IGNORE), "labelTrainIds/", 2000, is_cumulative=True),
}


def get_archive_name(server: str) -> str:
    return f"{server}_submission.zip"


class SubmissionWriter(DatasetEvaluator):
    """Writes `SERVER_submission.zip` for a test split with the 19 Cityscapes classes."""

    def __init__(self, dataset: Dataset, class_names: Sequence[str], manifest: OutputManifest | None) -> None:
        assert dataset.server
        self._manifest, self._server_name, self._server = manifest, dataset.server, _SERVERS[dataset.server]
        matches = match_classes(dataset.name, dataset.classes, class_names)
        self._values = np.array(self._server.values, np.uint8)[matches.numpy()]
        self.reset()

    def reset(self) -> None:
        self._files: dict[str, bytes] = {}  # about 30 kB each; in memory, so that ranks need no shared disk

    def process(self, inputs: Sequence[Sample], outputs: Sequence[Sample]) -> None:
        for sample, output in zip(inputs, outputs, strict=True):
            png = io.BytesIO()
            Image.fromarray(self._values[get_predicted_labels(output).cpu().numpy()]).save(png, "PNG")
            self._files[f"{self._server.prefix}{Path(sample['file_name']).stem}.png"] = png.getvalue()

    def evaluate(self) -> dict[str, Any]:
        """Write the archive, and return no metrics: only the server has the labels."""
        shards = comm.gather(self._files)
        if self._manifest and comm.is_main_process():
            self._write_zip(self._manifest, {name: png for shard in shards for name, png in shard.items()})
        comm.synchronize()
        return {}

    def _write_zip(self, manifest: OutputManifest, files: dict[str, bytes]) -> None:
        path, new_count = manifest.directory / get_archive_name(self._server_name), len(files)
        if self._server.is_cumulative and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                files = {name: archive.read(name) for name in archive.namelist()} | files
        with (
            manifest.stage_files([path], self._server_name) as partial_paths,
            zipfile.ZipFile(partial_paths[path], "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for name in sorted(files):
                archive.writestr(name, files[name])
        message = "Wrote %d predictions to %s, which now holds %d of the %d that the server expects."
        logger.info(message, new_count, path, len(files), self._server.image_count)
