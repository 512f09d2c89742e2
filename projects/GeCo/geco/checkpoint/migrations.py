"""Upgrading the content of an earlier checkpoint format, one version at a time."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from geco.config import CLASS_MEANS_KEY, flatten_config, unflatten_config

Content = dict[str, Any]  # a checkpoint file's top-level keys
Renames = Mapping[str, str]  # a pattern in the old tensor names -> its replacement


@dataclass(frozen=True)
class Migration:
    """The changes from one format to the next.

    Attributes:
        added: by new config key, the value that keeps the old behavior, or a function of the old values.
        moved, dropped: config keys that were renamed or removed.
        tensors: renames in the model and its training state. The `novelty` tensors match as `novelty.NAME`.
        conditional_tensors: by an old tensor name, renames that apply only to a state dict that has it.
        convert: any other change, applied last.
    """

    added: Mapping[str, Any] = field(default_factory=dict)
    moved: Mapping[str, str] = field(default_factory=dict)
    dropped: Collection[str] = ()
    tensors: Renames = field(default_factory=dict)
    conditional_tensors: Mapping[str, Renames] = field(default_factory=dict)
    convert: Callable[[Content], Content] = dict

    def __call__(self, content: Content) -> Content:
        values = dict(flatten_config(content["config"]))
        added = {key: value(values) if callable(value) else value for key, value in self.added.items()}
        training = content.get("training") and content["training"] | {
            part: self.rename_tensors(content["training"][part]) for part in ("unaveraged", "optimizer")
        }
        changes = {
            "config": unflatten_config(self._rename_keys(values) | added),
            "overridden": self._rename_keys(content.get("overridden", {})),
            "model": self.rename_tensors(content["model"]),
            "novelty": self.rename_tensors(content.get("novelty", {}), prefix="novelty."),
            "training": training,
        }
        return self.convert(content | changes)

    def _rename_keys(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self.moved.get(key, key): value for key, value in values.items() if key not in self.dropped}

    def rename_tensors(self, state: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        names = [prefix + name for name in state]
        conditional = [renames for marker, renames in self.conditional_tensors.items() if marker in names]
        for renames in (self.tensors, *conditional):
            for pattern, replacement in renames.items():
                names = [re.sub(pattern, replacement, name) for name in names]
        return {name.removeprefix(prefix): value for name, value in zip(names, state.values(), strict=True)}


def rename_legacy_tensors(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the raw `model` of any format, as Detectron2's checkpointer passes it. Current names stay."""
    for migration in MIGRATIONS.values():
        state_dict = migration.rename_tensors(state_dict)
    return dict(state_dict)


def select_head_state(novelty: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that a model's state dict takes from the tensors of its `novelty` score."""
    return {CLASS_MEANS_KEY: novelty["means"]} if novelty else {}


def _infer_resampling(values: Mapping[str, Any]) -> str:
    """Keep MMSegmentation's resampling, which skips pixels, only under the paper's protocol."""
    is_paper = values["MODEL.MASK_FORMER.IGNORED_AS_BACKGROUND"] and not values["INPUT.FOLLOW_SMALL_IMAGES"]
    return "mmseg" if is_paper else "area"


def _convert_format_1(content: Content) -> Content:
    """Mark every solver key as overridden with an unknown file value, as format 1 recorded no overrides."""
    solver_values = flatten_config(content["config"]["SOLVER"], "SOLVER.")
    return content | {"overridden": content["overridden"] or {key: None for key, _ in solver_values}}


def _convert_format_3(content: Content) -> Content:
    """Copy the class means into `model`, and drop the thresholds of scores that now read logits."""
    has_logits = content["config"]["MODEL"]["SEM_SEG_HEAD"]["NAME"] != "Mask2FormerHead"
    outdated = ("max_logit", "msp", "entropy", "energy") if has_logits else ()
    statistics = {
        key: {name: value for name, value in content.get(key, {}).items() if name not in outdated}
        for key in ("unknown_thresholds", "typical_scores")
    }
    return content | statistics | {"model": content["model"] | select_head_state(content["novelty"])}


# By the version that each starts from. A released migration never changes its result.
MIGRATIONS = {
    1: Migration(
        added={
            "INPUT.RANGE": [],
            "INPUT.BANDS": [],
            "INPUT.RESAMPLING": _infer_resampling,
            "INPUT.MIRRORED_CLASSES": [],
            "INPUT.SCALE": 1.0,
            "INPUT.TYPICAL_SIZE": [],
            "INPUT.TEST_ASPECT": 1.0,
            "MODEL.META_ARCHITECTURE": "GeCo",  # format 1 never read its stored value
            "MODEL.EXTRA_LOSSES": [],
            "MODEL.VIT.POSITIONS": "authors",
            "MODEL.VIT.ADAPTER": "lora",
            "MODEL.SEM_SEG_HEAD.NAME": "Mask2FormerHead",
            "MODEL.REFINER.ENABLED": False,
            "MODEL.REFINER.WIDTH": 24,
            "MODEL.REFINER.STRIDE": 2,
            "SOLVER.COMPILE": "never",
            "SOLVER.NOMINAL_ITER": 40000,
            "SOLVER.NOMINAL_IMAGES": 25000,
            "SOLVER.SOMA_WEIGHT_DECAY": [0.05, 0.00001],
            "TEST.ONE_PASS_PIXELS": 0,
            "TEST.WINDOW": [],
        },
        tensors={r"^objective\.open_set\.": "objective.outlier_contrast."},
        convert=_convert_format_1,
    ),
    2: Migration(added={"TEST.SNAP_TO_EDGES": False}),
    3: Migration(
        added={
            "MODEL.VIT.LORA.TRAIN_BIAS": False,
            "SOLVER.SOMA_SCHEDULES_HEAD": False,
            "MODEL.LIGHT_HEAD.CENTROID_WEIGHT": 12.0,
            "MODEL.LIGHT_HEAD.MAX_COSINE_MARGIN": 0.2,
            "MODEL.REFINER.SNAP_DILATIONS": [8, 4, 2, 1],
            "MODEL.REFINER.SNAP_RANGE_SIGMA": 0.2,
            "MODEL.NOVELTY.NUM_PROTOTYPES": 1000,
            "MODEL.NOVELTY.MIN_PROTOTYPES_PER_CLASS": 8,
            "MODEL.NOVELTY.MAX_PROTOTYPES_PER_CLASS": 200,
            "MODEL.NOVELTY.FIT_IMAGE_RATIO": 4,
            "MODEL.NOVELTY.FIT_PIXELS": 200000,
            "MODEL.NOVELTY.FIT_WINDOWS": 4,
            "MODEL.NOVELTY.CONFIDENCE_THRESHOLD": 0.8,
            "MODEL.NOVELTY.MAX_SHIFT_RATIO": 0.7,
            "MODEL.NOVELTY.MAX_SHIFT_NORM": 0.42,
            "MODEL.NOVELTY.IMAGE_SHIFT_AREA": 0.05,
            "MODEL.NOVELTY.SMOOTHING_TEMPERATURE": 0.07,
            "MODEL.NOVELTY.LOGIT_UNCERTAINTY_WEIGHT": 0.75,
            "MODEL.NOVELTY.CLASS_MAP_UNCERTAINTY_WEIGHT": 0.4,
            "MODEL.NOVELTY.OUTLIER_EXPOSURE_SCALE": 2.0,
            "MODEL.NOVELTY.NO_CLASS_WEIGHT": 1.0,
            "MODEL.NOVELTY.UNCERTAINTY_SHARING": 0.6,
            "MODEL.NOVELTY.UPSAMPLE_FACTOR": 7,
            "MODEL.NOVELTY.UPSAMPLE_SIGMA": 0.7,
            "MODEL.NOVELTY.FLOOR_SLOPE": 7.0,
            "MODEL.NOVELTY.THRESHOLD_MARGIN": 1.9,
        },
        tensors={
            r"^(backbone\.blocks\.\d+\.\w+)\.start_([AB])$": r"\1.initial_\2",
            r"^sem_seg_head\.predictor\.link\.narrow\.": "sem_seg_head.predictor.link.token_proj.",
            r"^refiner\.edges\.": "refiner.stem.",
            r"^refiner\.shapes\.": "refiner.local_conv.",
            r"^refiner\.mix\.": "refiner.dilated_conv.",
            r"^refiner\.context\.": "refiner.embedding_proj.",
            r"^refiner\.spread\.": "refiner.upsample.",
            r"^refiner\.by_class\.hints$": "refiner.by_class.class_embedding",
            r"^refiner\.by_class\.corrections$": "refiner.by_class.residual_classifier",
            r"^objective\.regulariser\.": "objective.regularizer.",
            r"^novelty\.longest_offset$": "novelty.max_shift_norm",
            r"^novelty\.doubt_weight$": "novelty.uncertainty_weight",
            r"^novelty\.typical_doubt$": "novelty.median_uncertainty",
            r"^novelty\.unclaimed_weight$": "novelty.no_class_weight",
        },
        conditional_tensors={
            "sem_seg_head.spread_again.weight": {  # LightHead; a plug-in head may have a layer `spread` too
                r"^sem_seg_head\.spread\.": "sem_seg_head.upsample1.",
                r"^sem_seg_head\.spread_again\.": "sem_seg_head.upsample2.",
            }
        },
        convert=_convert_format_3,
    ),
}
