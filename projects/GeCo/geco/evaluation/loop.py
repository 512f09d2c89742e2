"""Evaluating a model on datasets."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.utils import comm

from geco.data import Dataset, open_dataset, validate_dataset
from geco.evaluation.build import build_evaluator
from geco.evaluation.results import RESULTS_FILE_NAME, add_mean, is_results_file, print_results, write_results
from geco.evaluation.submission import get_archive_name
from geco.evaluation.tables import PER_IMAGE, TABLE_NAMES, encode_tables
from geco.inference.segmenter import Segmenter
from geco.utils.console import track_progress
from geco.utils.io import OutputManifest, compute_file_digest
from geco.utils.prefetch import prefetch

logger = logging.getLogger(__name__)

Results = dict[str, Any]


class EvaluationRunner:
    """Evaluates on the test sets `names`, and writes to the directory of the main process's `manifest`.

    The constructor and `validate` raise early for any input that would make `run` fail.
    """

    def __init__(self, names: Sequence[str], manifest: OutputManifest | None) -> None:
        self.datasets = [open_dataset(name, "test") for name in dict.fromkeys(names)]
        self._manifest = manifest if comm.is_main_process() else None
        if self._manifest:
            directory = self._manifest.directory
            # An earlier results file is no conflict, since it is backed up.
            outputs = {} if is_results_file(directory / RESULTS_FILE_NAME) else {RESULTS_FILE_NAME: ""}
            outputs |= dict.fromkeys(TABLE_NAMES if names else (), "")
            outputs |= {get_archive_name(data.server): data.server for data in self.datasets if data.server}
            self._manifest.check_writable({directory / name: input_id for name, input_id in outputs.items()})

    def validate(self, class_names: Sequence[str]) -> None:
        for dataset in self.datasets:
            validate_dataset(dataset)
            build_evaluator(dataset, class_names)

    def run(
        self,
        segmenter: Segmenter,
        model_file: Path,
        extra_entries: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> Results:
        """Evaluate, write and print the metrics, adding `model_file` and `extra_entries` by dataset."""
        digest = compute_file_digest(model_file) if self._manifest else None
        source = comm.all_gather(digest and {"path": os.path.abspath(model_file), "sha256": digest})[0]
        if any(dataset.has_anomalies for dataset in self.datasets):
            segmenter.warn_if_fallback_score()
        results = evaluate_datasets(segmenter, self.datasets, self._manifest)
        tables = encode_tables(results) if self._manifest else {}
        for dataset in self.datasets:
            results[dataset.name].pop(PER_IMAGE, None)
            results[dataset.name] |= {"checkpoint": source, **(extra_entries or {}).get(dataset.name, {})}
        if self._manifest:
            try:
                logger.info("Wrote %s", write_results(results, self._manifest, tables))
            finally:
                print_results(results)
        return results


def evaluate_datasets(
    segmenter: Segmenter, datasets: Sequence[Dataset], manifest: OutputManifest | None = None
) -> Results:
    """Return the metrics by dataset name on every rank. The images are sharded without padding."""
    return add_mean({dataset.name: _evaluate_dataset(segmenter, dataset, manifest) for dataset in datasets})


def _evaluate_dataset(segmenter: Segmenter, dataset: Dataset, manifest: OutputManifest | None) -> Results:
    logger.info("Evaluating on %s (%d images)", dataset.name, len(dataset.records))
    dataset, threshold = dataset.with_intensity_mapping(segmenter.intensity_mapping), segmenter.threshold
    evaluator = build_evaluator(dataset, segmenter.classes, manifest, per_image=True, threshold=threshold)
    needs_scores = dataset.has_anomalies or (dataset.has_labels and threshold is not None)
    scores = [segmenter.score] if needs_scores else []
    shard = dataset.records[comm.get_rank() :: comm.get_world_size()]
    samples = prefetch(lambda record: (record, *dataset.read(record)), shard)
    for record, image, label in track_progress(samples, dataset.name, len(shard)):
        nodata = None if label is None else dataset.read_nodata(record)  # a test server accepts only classes
        labels, anomalies = segmenter.run_inference(image, scores, dataset, nodata)
        sample: dict[str, Any] = {"file_name": str(record.image)}
        if label is not None:
            sample["sem_seg"] = torch.tensor(label)
        evaluator.process([sample], [{"labels": labels} | ({"anomaly": anomalies[0]} if scores else {})])
    return evaluator.evaluate()
