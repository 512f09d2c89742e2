"""The type, range and role of each key. `Base-GeCo.yaml` has the defaults and documents the keys."""

import enum
from dataclasses import dataclass
from typing import Any, Literal

from geco.config.validation import (
    Bands,
    Flag,
    IntensityRange,
    PathText,
    ScaleFactor,
    Text,
    make_float_type,
    make_integer_type,
    make_list_type,
)
from geco.errors import GeCoError


class Role(enum.Flag):
    """When a key is read, which decides where it may change."""

    ARCHITECTURE = enum.auto()  # defines what the weights mean, even if it changes no tensor's shape
    SCALE = enum.auto()  # sets the working resolution
    TRAINING = enum.auto()  # defines a run's samples or losses, so it cannot change within the run
    SOLVER = enum.auto()  # may change when a run is resumed
    INPUTS = enum.auto()  # locates a run's data and initial weights
    CALIBRATION = enum.auto()  # read when training ends; the stored thresholds depend on it
    TEST = enum.auto()  # read at inference
    MACHINE = enum.auto()  # affects the location and speed of the computation, but not its result


@dataclass(frozen=True)
class Key:
    annotation: Any  # the pydantic type of its values
    role: Role
    unset: Any = None  # the value that defers to the data, the backbone or a checkpoint


def _make_keys(prefix: str, role: Role, **annotations: Any) -> dict[str, Key]:
    return {prefix + name: Key(annotation, role) for name, annotation in annotations.items()}


_Natural, _Count = make_integer_type(0), make_integer_type(1)
_Side, _Width = make_integer_type(1, 65_536), make_integer_type(1, 16_384)
_LayerCount = make_integer_type(1, 256)
_NonNegative, _Fraction = make_float_type(0), make_float_type(0, 1)
_Scales = make_list_type(make_float_type(0.01, 8), allow_empty=False)
_SHARED_SCALE = Role.SCALE | Role.TRAINING | Role.TEST

KEYS: dict[str, Key] = {
    "VERSION": Key(make_integer_type(2, 2), Role.MACHINE),  # Detectron2's
    "SEED": Key(make_integer_type(-1, 2**63 - 1), Role.TRAINING, unset=-1),
    "OUTPUT_DIR": Key(PathText, Role.MACHINE),
    **_make_keys(
        "DATASETS.", Role.INPUTS, TRAIN=make_list_type(Text), TEST=make_list_type(Text), OUTLIERS=Text
    ),
    "DATALOADER.NUM_WORKERS": Key(make_integer_type(-1, 256), Role.MACHINE),
    "INPUT.RANGE": Key(IntensityRange, Role.TRAINING | Role.TEST, unset=[]),
    "INPUT.BANDS": Key(Bands, Role.TRAINING | Role.TEST, unset=[]),
    "INPUT.MIRRORED_CLASSES": Key(make_list_type(make_integer_type(0, 253)), Role.TRAINING, unset=[]),
    "INPUT.RESAMPLING": Key(Literal["area", "mmseg"], Role.SOLVER | Role.TEST),
    **_make_keys(
        "INPUT.",
        Role.TRAINING | Role.SCALE,
        MIN_SIZE_TRAIN=make_list_type(_Side, allow_empty=False),
        MIN_SIZE_TRAIN_SAMPLING=Literal["choice", "range"],
        MAX_SIZE_TRAIN=_Count,
        FOLLOW_SMALL_IMAGES=Flag,
    ),
    **_make_keys("INPUT.", _SHARED_SCALE, MIN_SIZE_TEST=_Natural, MAX_SIZE_TEST=_Natural),
    "INPUT.SCALE": Key(ScaleFactor, _SHARED_SCALE, unset=0),
    "INPUT.TEST_ASPECT": Key(make_float_type(1, 100), _SHARED_SCALE),
    "INPUT.TYPICAL_SIZE": Key(make_list_type(_Count, 0, 2), _SHARED_SCALE),
    "INPUT.CROP.SIZE": Key(make_list_type(make_integer_type(1, 4096), 2), _SHARED_SCALE),
    "INPUT.CROP.SINGLE_CATEGORY_MAX_AREA": Key(_Fraction, Role.TRAINING),
    **_make_keys(
        "INPUT.",
        Role.TRAINING,
        FORMAT=Literal["RGB"],
        RARE_CLASS_PROBABILITY=_Fraction,
        RANDOM_FLIP=Literal["horizontal", "none"],
        COLOR_AUG_SSD=Flag,
    ),
    **_make_keys(
        "INPUT.OUTLIERS.",
        Role.TRAINING,
        PROBABILITY=_Fraction,
        SCALES=_Scales,
        MIN_IMAGE_SIZE=_Natural,
        KNOWN_CATEGORIES=make_list_type(Text),
    ),
    "MODEL.DEVICE": Key(Text, Role.MACHINE | Role.TEST),
    "MODEL.META_ARCHITECTURE": Key(Text, Role.ARCHITECTURE),
    "MODEL.WEIGHTS": Key(PathText, Role.INPUTS),
    "MODEL.PIXEL_MEAN": Key(make_list_type(_NonNegative, 0, 3), Role.ARCHITECTURE, unset=[]),
    "MODEL.PIXEL_STD": Key(make_list_type(make_float_type(0.001), 0, 3), Role.ARCHITECTURE, unset=[]),
    "MODEL.BACKBONE.NAME": Key(Text, Role.ARCHITECTURE),
    "MODEL.VIT.WEIGHTS": Key(PathText, Role.MACHINE | Role.TEST, unset=""),
    "MODEL.VIT.PRETRAINED": Key(Flag, Role.INPUTS),
    "MODEL.VIT.ACTIVATION_CHECKPOINTING": Key(Flag, Role.MACHINE),
    **_make_keys(
        "MODEL.VIT.",
        Role.ARCHITECTURE,
        NAME=Text,
        WIDTH=make_integer_type(0, 8192),
        DEPTH=make_integer_type(0, 256),
        HEADS=make_integer_type(0, 256),
        TAPS=make_list_type(_Natural, 4),
        MODE=Literal["lora", "frozen", "full"],
        ADAPTER=Literal["lora", "soma", "rein"],
    ),
    "MODEL.VIT.PATCH_SIZE": Key(make_integer_type(0, 256), Role.ARCHITECTURE, unset=0),
    "MODEL.VIT.POSITIONS": Key(Literal["auto", "timm", "authors"], Role.ARCHITECTURE, unset="auto"),
    "MODEL.EXTRA_LOSSES": Key(make_list_type(Text), Role.TRAINING),
    "MODEL.SEM_SEG_HEAD.NAME": Key(Text, Role.ARCHITECTURE),
    **_make_keys("MODEL.VIT.LORA.", Role.ARCHITECTURE, FIRST_BLOCK=_Natural, RANK=_Width, ALPHA=_NonNegative),
    "MODEL.VIT.LORA.TRAIN_BIAS": Key(Flag, Role.ARCHITECTURE),
    "MODEL.SEM_SEG_HEAD.NUM_CLASSES": Key(make_integer_type(0, 254), Role.TRAINING, unset=0),
    "MODEL.SEM_SEG_HEAD.CLASS_NAMES": Key(make_list_type(Text), Role.TRAINING, unset=[]),
    **_make_keys(
        "MODEL.SEM_SEG_HEAD.",
        Role.ARCHITECTURE,
        CONVS_DIM=make_integer_type(1, 4096),
        MASK_DIM=make_integer_type(1, 4096),
        TRANSFORMER_ENC_LAYERS=_LayerCount,
        TRANSFORMER_ENC_DIM_FEEDFORWARD=_Width,
        DEFORMABLE_TRANSFORMER_ENCODER_N_HEADS=_LayerCount,
        DEFORMABLE_TRANSFORMER_ENCODER_N_POINTS=_LayerCount,
    ),
    **_make_keys(
        "MODEL.REFINER.",
        Role.ARCHITECTURE,
        ENABLED=Flag,
        WIDTH=make_integer_type(2, 1024),
        STRIDE=make_integer_type(1, 2),
    ),
    **_make_keys(
        "MODEL.MASK_FORMER.",
        Role.ARCHITECTURE,
        HIDDEN_DIM=make_integer_type(1, 4096),
        NUM_OBJECT_QUERIES=_Width,
        NHEADS=_LayerCount,
        DIM_FEEDFORWARD=_Width,
        DEC_LAYERS=_LayerCount,
    ),
    **_make_keys(
        "MODEL.MASK_FORMER.",
        Role.TRAINING,
        DEEP_SUPERVISION=Flag,
        NO_OBJECT_WEIGHT=_NonNegative,
        CLASS_WEIGHT=_NonNegative,
        MASK_WEIGHT=_NonNegative,
        DICE_WEIGHT=_NonNegative,
        TRAIN_NUM_POINTS=make_integer_type(1, 2**20),
        OVERSAMPLE_RATIO=make_float_type(0, 100),
        IMPORTANCE_SAMPLE_RATIO=_Fraction,
        IGNORED_AS_BACKGROUND=Flag,
    ),
    **_make_keys(
        "MODEL.GECO.",
        Role.TRAINING,
        ENABLED=Flag,
        RADIUS=make_float_type(0, 1000),
        ALPHA=_NonNegative,
        NUM_PROTOTYPES=make_integer_type(0, 16_384),
        LOSS_WEIGHT=_NonNegative,
        MIN_NEIGHBORS=make_integer_type(1, 1024),
        MAX_NEIGHBORS=make_integer_type(1, 1024),
        TANGENT_DIM=make_integer_type(1, 1024),
        BETA=_NonNegative,
        PERTURBATION=Literal["curvature", "random"],
        CONSISTENCY=Literal["geodesic", "mse"],
        GRADIENT_SHARE=_NonNegative,
        MEASURE_PERIOD=_Count,
        FIRST_BLOCK=_Natural,
        BATCH_FRACTION=make_float_type(0.001, 1),
    ),
    **_make_keys(
        "MODEL.OPEN_SET.", Role.TRAINING, CONTRASTIVE_WEIGHT=_NonNegative, SCORE_WEIGHT=_NonNegative
    ),
    **_make_keys(
        "MODEL.LIGHT_HEAD.",
        Role.CALIBRATION,
        CENTROID_WEIGHT=make_float_type(0, 1000),
        MAX_COSINE_MARGIN=make_float_type(0, 2),
    ),
    **_make_keys(
        "MODEL.REFINER.",
        Role.CALIBRATION,
        SNAP_DILATIONS=make_list_type(make_integer_type(1, 64), allow_empty=False),
        SNAP_RANGE_SIGMA=make_float_type(0.001, 100),
    ),
    **_make_keys(
        "MODEL.NOVELTY.",
        Role.CALIBRATION,
        NUM_PROTOTYPES=_Side,
        MIN_PROTOTYPES_PER_CLASS=_Width,
        MAX_PROTOTYPES_PER_CLASS=_Width,
        FIT_IMAGE_RATIO=make_integer_type(1, 1024),
        FIT_PIXELS=_Count,
        FIT_WINDOWS=make_integer_type(1, 1024),
        CONFIDENCE_THRESHOLD=_Fraction,
        MAX_SHIFT_RATIO=_NonNegative,
        MAX_SHIFT_NORM=_NonNegative,
        IMAGE_SHIFT_AREA=_Fraction,
        SMOOTHING_TEMPERATURE=_NonNegative,
        LOGIT_UNCERTAINTY_WEIGHT=_NonNegative,
        CLASS_MAP_UNCERTAINTY_WEIGHT=_NonNegative,
        OUTLIER_EXPOSURE_SCALE=_NonNegative,
        NO_CLASS_WEIGHT=_NonNegative,
        UNCERTAINTY_SHARING=_Fraction,
        UPSAMPLE_FACTOR=make_integer_type(1, 64),
        UPSAMPLE_SIGMA=_NonNegative,
        FLOOR_SLOPE=_NonNegative,
        THRESHOLD_MARGIN=make_float_type(1),
    ),
    "SOLVER.MAX_ITER": Key(_Natural, Role.SOLVER, unset=0),
    "SOLVER.IMS_PER_BATCH": Key(_Width, Role.TRAINING),
    **_make_keys(
        "SOLVER.",
        Role.SOLVER,
        NOMINAL_ITER=_Count,
        NOMINAL_IMAGES=_Count,
        ACCUMULATION_STEPS=_Width,
        BASE_LR=_NonNegative,
        BACKBONE_MULTIPLIER=_NonNegative,
        WEIGHT_DECAY=_NonNegative,
        SOMA_WEIGHT_DECAY=make_list_type(_NonNegative, 2),
        SOMA_SCHEDULES_HEAD=Flag,
        POLY_LR_POWER=_NonNegative,
        WARMUP_FRACTION=_Fraction,
    ),
    **_make_keys("SOLVER.CLIP_GRADIENTS.", Role.SOLVER, ENABLED=Flag, CLIP_VALUE=_NonNegative),
    **_make_keys(
        "SOLVER.AVERAGE.", Role.SOLVER, ENABLED=Flag, START_FRACTION=_Fraction, HORIZON_FRACTION=_Fraction
    ),
    "SOLVER.AMP.ENABLED": Key(Flag, Role.SOLVER | Role.TEST),
    "SOLVER.COMPILE": Key(Literal["auto", "always", "never"], Role.SOLVER, unset="auto"),
    "SOLVER.CUDA_GRAPHS": Key(Flag, Role.MACHINE | Role.TEST),
    **_make_keys(
        "SOLVER.",
        Role.MACHINE,
        CHECKPOINT_PERIOD=_Natural,
        CHECKPOINT_MINUTES=_NonNegative,
        CHECKPOINTS_KEPT=_Count,
    ),
    "TEST.EVAL_PERIOD": Key(_Natural, Role.MACHINE),
    **_make_keys(
        "TEST.",
        Role.TEST,
        ONE_PASS_PIXELS=make_integer_type(0, 2**24),
        WINDOW=make_list_type(make_integer_type(1, 4096), 0, 2),
        WINDOW_OVERLAP=_Fraction,
        SNAP_TO_EDGES=Flag,
        ANOMALY_SCORE=Text,
        ANOMALY_SMOOTHING=Flag,
    ),
    **_make_keys("TEST.AUG.", Role.TEST, ENABLED=Flag, SCALES=_Scales, FLIP=Flag),
    **_make_keys("TEST.", Role.CALIBRATION, FALSE_ALARM_RATE=_Fraction, CALIBRATION_IMAGES=_Count),
}

# A test-time key that has no effect unless another is true.
REQUIRED_SWITCHES = {
    "TEST.AUG.SCALES": "TEST.AUG.ENABLED",
    "TEST.AUG.FLIP": "TEST.AUG.ENABLED",
    "TEST.SNAP_TO_EDGES": "MODEL.REFINER.ENABLED",
}
SIZE_KEYS = ("INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN", "INPUT.MIN_SIZE_TEST", "INPUT.MAX_SIZE_TEST")
NOVELTY = "novelty"  # the default TEST.ANOMALY_SCORE, and the map that it reads
CLASS_MEANS_KEY = "sem_seg_head.class_means"  # in the state dict of a finished model

ADDED_DEFAULTS: dict[str, Any] = {}
_ADDED_TYPES = {bool: Flag, int: make_integer_type(-(2**63), 2**63), float: make_float_type(None), str: Text}


def add_config_key(key: str, default: Any, role: Role = Role.ARCHITECTURE) -> None:
    """Register a custom key in every config. Its values must have the type of `default`.

    Args:
        key: dotted, such as `MODEL.MY_HEAD.WIDTH`.
        default: a bool, int, float or str, or a list of one of those.
        role: ARCHITECTURE if the weights depend on it, TRAINING for a loss term, and TEST for a score.
    """
    is_list = isinstance(default, list | tuple)
    annotation = _ADDED_TYPES.get(type(next(iter(default), "") if is_list else default))
    if annotation is None:
        raise GeCoError(f"The key {key} cannot be added: its default must be a bool, number, string or list.")
    clashes = [known for known in KEYS if f"{known}.".startswith(f"{key}.") or key.startswith(f"{known}.")]
    if clashes and key not in ADDED_DEFAULTS:
        raise GeCoError(f"The key {key} cannot be added: it clashes with {clashes[0]}.")
    KEYS[key], ADDED_DEFAULTS[key] = Key(make_list_type(annotation) if is_list else annotation, role), default
