"""Validating datasets before the first training step or evaluation."""

import logging
from collections.abc import Sequence

from geco.data.dataset import Dataset, normalize_class_name, raise_problems, sample_evenly
from geco.data.sources.file_dataset import FileDataset
from geco.data.taxonomy.merging import get_source_dataset, merge_classes
from geco.data.validation import consistency, scan
from geco.errors import GeCoError, format_truncated_list
from geco.utils.sizes import Size

logger = logging.getLogger(__name__)

_GENERATED_SAMPLE_SIZE = 8


def validate_dataset(dataset: Dataset) -> scan.ScanResult:
    """Check the headers and decode the labels. Raise a GeCoError unless `dataset` can be evaluated."""
    if not isinstance(dataset, FileDataset):
        records = sample_evenly(dataset.records, _GENERATED_SAMPLE_SIZE)
        result = scan.scan_records(dataset, records, [scan.count_label])
    elif dataset.is_benchmark:
        result = scan.scan_dataset(dataset, [scan.read_headers])
        raise_problems(dataset.name, list(result.problems))
        records = sample_evenly(dataset.records, scan.BENCHMARK_SAMPLE_SIZE)
        result.merge(scan.scan_records(dataset, records, [scan.count_label]))
    else:
        result = scan.scan_dataset(dataset, [scan.read_headers, scan.count_label])
    for warning in consistency.get_orientation_warnings(result):
        logger.warning("%s: %s", dataset.name, warning)
    raise_problems(dataset.name, list(result.problems) or consistency.find_label_problems(dataset, result))
    return result


def validate_for_training(datasets: Sequence[Dataset]) -> set[Size]:
    """Return the image sizes. Raise unless all `datasets` are valid and have two classes in total."""
    sources = list(map(get_source_dataset, datasets))
    declared = {normalize_class_name(entry.name): entry.name for entry in merge_classes(sources)}
    sizes: set[Size] = set()
    present: set[str] = set()
    for dataset in sources:
        result = validate_dataset(dataset)
        sizes |= {measures.size for measures in result.measures.values()}
        present |= set(map(normalize_class_name, consistency.list_present_classes(dataset, result)))
    names = " and ".join(dataset.name for dataset in datasets)
    if len(present) == 1:
        raise GeCoError(
            consistency.format_single_class_problem(names, declared[present.pop()], len(declared))
        )
    if absent := [name for key, name in declared.items() if key not in present]:
        logger.warning("The labels checked in %s have no pixel of: %s.", names, format_truncated_list(absent))
    return sizes
