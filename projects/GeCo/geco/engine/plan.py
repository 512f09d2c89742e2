"""A run's complete config and datasets, validated as far as possible before the first step."""

import logging
import os
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from geco.checkpoint import set_classes
from geco.config import convert_to_dict, flatten_config, override_config
from geco.data import (
    Dataset,
    IntensityMapping,
    merge_classes,
    open_dataset,
    remap_classes,
    validate_for_training,
)
from geco.data.fingerprint import compute_fingerprint
from geco.data.outliers import open_outliers
from geco.data.sources.file_dataset import FileDataset, resolve_shared_mapping
from geco.data.sources.splits import find_test_split
from geco.data.taxonomy.flipping import compute_flip_permutation
from geco.data.validation.overlap import find_overlaps
from geco.engine.auto_config import choose_compile_mode, choose_scale, choose_steps
from geco.engine.request import TrainingRequest
from geco.engine.resume import check_same_run, load_resume_checkpoint
from geco.engine.run_directory import RunDirectory
from geco.errors import GeCoError
from geco.evaluation.loop import EvaluationRunner
from geco.meta_arch import check_registered_names
from geco.modeling.backbones.pretrained import fill_backbone_defaults
from geco.utils.devices import resolve_device

logger = logging.getLogger(__name__)


class TrainingPlan:
    """Constructing it writes no file. Every rank constructs an identical one.

    Attributes:
        cfg: the frozen config, completed with the seed and with what the data and the backbone determine.
        resumed_checkpoint: the run's latest checkpoint, if it has one.
        initial_checkpoint: that, or else the checkpoint to fine-tune, if there is one.
        fingerprints: by training-set name.
        extra_results: by test-set name, what its entry in `results.json` holds besides the metrics.
    """

    def __init__(self, request: TrainingRequest, device: str) -> None:
        self.run_directory, self.device = RunDirectory(request.output_directory), resolve_device(device)
        self.config_source = request.config
        resumed = load_resume_checkpoint(self.run_directory) if request.resume else None
        settings = request.resolve_settings(resumed, device)
        self.resumed_checkpoint, self.initial_checkpoint = resumed, settings.initial_checkpoint
        self.cfg, self._overridden = settings.cfg, settings.overridden
        _check_settings(self.cfg)
        manifest = None
        if comm.is_main_process():
            manifest = self.run_directory.open_manifest(
                bool(resumed), request.overwrite, self.cfg.MODEL.WEIGHTS
            )

        datasets = [open_dataset(name, "train") for name in self.cfg.DATASETS.TRAIN]
        if not (self.cfg.DATASETS.TEST or resumed or "DATASETS.TEST" in request.overrides):
            self._select_test_splits(datasets)
        self.evaluation_runner = EvaluationRunner(self.cfg.DATASETS.TEST, manifest)
        self.classes = merge_classes(datasets)
        self._complete_config(datasets)
        mapping = IntensityMapping.from_config(self.cfg)
        datasets = [dataset.with_intensity_mapping(mapping) for dataset in datasets]
        self.fingerprints = {dataset.name: compute_fingerprint(dataset) for dataset in datasets}
        if resumed:
            check_same_run(self.cfg, self.fingerprints, resumed)
        self.train_sets = [remap_classes(dataset, self.classes) for dataset in datasets]

        sizes = validate_for_training(self.train_sets)
        if settings.fits_sizes:
            self._apply_choices(choose_scale(self.cfg, self.train_sets, sizes, not settings.keeps_crop))
        if not self.cfg.SOLVER.MAX_ITER:
            self._apply_choices(choose_steps(self.cfg, sum(len(dataset.records) for dataset in datasets)))
        if self.cfg.SOLVER.COMPILE == "auto":
            self._apply_choices(choose_compile_mode(self.cfg, self.device))
        self.evaluation_runner.validate(self.class_names)
        self.extra_results: dict[str, dict[str, Any]] = {}
        for overlap in find_overlaps(datasets, self.evaluation_runner.datasets):
            logger.warning("%s", overlap.format_warning())
            self.extra_results[overlap.test_set.name] = {"training_overlap": overlap.to_json()}
        self.outliers = open_outliers(self.cfg, self.classes) if self.cfg.DATASETS.OUTLIERS else None

    @property
    def class_names(self) -> list[str]:
        return [semantic_class.name for semantic_class in self.classes]

    def get_resume_metadata(self) -> dict[str, Any]:
        """Return the checkpoint fields with which the run can resume without its original command."""
        working_directory = self.resumed_checkpoint.working_folder if self.resumed_checkpoint else ""
        return {
            "config": convert_to_dict(self.cfg),
            "overridden": self._overridden,
            "working_folder": working_directory or os.getcwd(),
        }

    def _apply_choices(self, values: dict[str, Any]) -> None:
        """Apply automatic `values`, recorded as overrides so that the original command resumes the run."""
        previous = dict(flatten_config(self.cfg))
        self._overridden = {key: previous[key] for key in values} | self._overridden
        self.cfg = override_config(self.cfg, values)

    def _select_test_splits(self, datasets: list[Dataset]) -> None:
        names = [
            f"{dataset.name}:{split}"
            for dataset in datasets
            if isinstance(dataset, FileDataset)
            and (split := find_test_split(dataset.splits, dataset.records))
        ]
        if names := list(dict.fromkeys(names)):
            logger.info("The test set is %s.", " and ".join(names))
            self._apply_choices({"DATASETS.TEST": names})

    def _complete_config(self, datasets: list[Dataset]) -> None:
        cfg, names, is_new_run = self.cfg, self.class_names, self.resumed_checkpoint is None
        cfg.defrost()
        if cfg.MODEL.VIT.WEIGHTS:  # checkpoints store it, and are used from other directories
            cfg.MODEL.VIT.WEIGHTS = os.path.abspath(cfg.MODEL.VIT.WEIGHTS)
        if cfg.SEED < 0:
            cfg.SEED = int(comm.shared_random_seed())
        fill_backbone_defaults(cfg)
        set_classes(cfg, names, "The training data")
        if is_new_run and not cfg.INPUT.MIRRORED_CLASSES:
            cfg.INPUT.MIRRORED_CLASSES = permutation = compute_flip_permutation(self.classes)
            if pairs := [f"{names[a]} and {names[b]}" for a, b in enumerate(permutation) if a < b]:
                logger.info("In a flipped image, these classes swap: %s.", "; ".join(pairs))
        if sorted(cfg.INPUT.MIRRORED_CLASSES) not in ([], list(range(len(names)))):
            raise GeCoError(
                f"INPUT.MIRRORED_CLASSES is no permutation of the {len(names)} class ids. Remove it."
            )
        mapping = resolve_shared_mapping(datasets, IntensityMapping.from_config(cfg), measure=is_new_run)
        if mapping.range and not cfg.INPUT.RANGE:
            logger.info(
                "High-bit-depth images are read with %g as black and %g as white. The model stores that.",
                *mapping.range,
            )
        cfg.INPUT.RANGE, cfg.INPUT.BANDS = list(mapping.range), list(mapping.bands)
        cfg.freeze()


def _check_settings(cfg: CfgNode) -> None:
    micro_batch_count = comm.get_world_size() * cfg.SOLVER.ACCUMULATION_STEPS
    if cfg.SOLVER.IMS_PER_BATCH % micro_batch_count:
        raise GeCoError(
            f"SOLVER.IMS_PER_BATCH is {cfg.SOLVER.IMS_PER_BATCH}. Make it a multiple of {micro_batch_count}: "
            "the number of processes times SOLVER.ACCUMULATION_STEPS."
        )
    for key in ("MIN_SIZE_TEST", "MAX_SIZE_TEST"):
        if not cfg.INPUT[key]:
            raise GeCoError(f"INPUT.{key} is 0 (no limit), but must be at least 1 in training.")
    check_registered_names(cfg)
    if not cfg.DATASETS.TRAIN:
        raise GeCoError("There is nothing to train on. Name a dataset with --train or DATASETS.TRAIN.")
