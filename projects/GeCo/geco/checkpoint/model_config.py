"""The configs with which a checkpoint's model is built and tested."""

from collections.abc import Sequence

from detectron2.config import CfgNode

from geco.checkpoint.format import Checkpoint
from geco.config import (
    KEYS,
    NOVELTY,
    REQUIRED_SWITCHES,
    Mode,
    Overrides,
    Role,
    Values,
    flatten_config,
    override_config,
    read_config,
    remove_size_limits,
    resolve_config,
    validate_overrides,
)
from geco.errors import GeCoError


def get_stored_values(checkpoint: Checkpoint) -> Values:
    return checkpoint.stored_config.portable_values


def resolve_test_config(checkpoint: Checkpoint, overrides: Overrides = ()) -> CfgNode:
    """Return the checkpoint's frozen config, with `overrides` that must each take effect."""
    return resolve_config(None, overrides, checkpoint.stored_config, Mode.TEST)


def resolve_model_config(cfg: CfgNode, checkpoint: Checkpoint) -> CfgNode:
    """Return a copy of `cfg` that builds the checkpoint's model, or raise if the two conflict."""
    config = read_config({key: value for key, value in flatten_config(cfg) if key in KEYS})
    resolved = resolve_config(config, (), checkpoint.stored_config, Mode.BUILD)
    return make_config_for_loading(override_config(cfg, resolved), checkpoint)


def make_config_for_loading(
    cfg: CfgNode, checkpoint: Checkpoint, use_checkpoint_classes: bool = True
) -> CfgNode:
    """Return a mutable copy of `cfg` for a model into which the caller loads `checkpoint`."""
    cfg = override_config(cfg, {"MODEL.WEIGHTS": "", "MODEL.VIT.PRETRAINED": checkpoint.backbone is not None})
    cfg.defrost()
    if use_checkpoint_classes:
        set_classes(cfg, checkpoint.class_names, str(checkpoint.path))
    return cfg


def extract_test_overrides(cfg: CfgNode, overrides: Overrides = ()) -> Values:
    """Extract the overrides for testing MODEL.WEIGHTS from a complete `cfg`, as Detectron2's scripts take."""
    if not cfg.MODEL.WEIGHTS:
        raise GeCoError("No checkpoint is given. Name one in MODEL.WEIGHTS.")
    arguments = ("MODEL.WEIGHTS", "DATASETS.TEST", "OUTPUT_DIR")
    explicit = {key: value for key, value in validate_overrides(overrides).items() if key not in arguments}
    if cfg.MODEL.WEIGHTS.lower().endswith(".onnx"):  # the file stores its settings
        return explicit
    checkpoint = Checkpoint.load(cfg.MODEL.WEIGHTS)
    values = dict(flatten_config(resolve_model_config(cfg, checkpoint)))
    values["TEST.ANOMALY_SCORE"] = resolve_score_name(checkpoint, values["TEST.ANOMALY_SCORE"])
    inactive_keys = [key for key, switch in REQUIRED_SWITCHES.items() if not values[switch]]
    test_keys = [key for key in KEYS if Role.TEST in KEYS[key].role and key not in inactive_keys]
    return {key: values[key] for key in test_keys} | remove_size_limits(explicit)


def resolve_score_name(checkpoint: Checkpoint, name: str) -> str:
    """Replace the novelty score, which is fitted only when training ends, by `rba` until then."""
    return "rba" if name == NOVELTY and not checkpoint.novelty else name


def uses_fallback_score(checkpoint: Checkpoint) -> bool:
    """Return whether the score is known to miss unknown objects, and was not chosen for outlier exposure."""
    config = checkpoint.config
    is_untrained_rba = config["TEST"]["ANOMALY_SCORE"] == "rba" and not config["DATASETS"]["OUTLIERS"]
    return not checkpoint.novelty or is_untrained_rba


def set_classes(cfg: CfgNode, names: Sequence[str], origin: str) -> None:
    """Write the class `names` of `origin` into `cfg`, or raise if `cfg` specifies others."""
    head = cfg.MODEL.SEM_SEG_HEAD
    if head.NUM_CLASSES not in (0, len(names)) or list(head.CLASS_NAMES) not in ([], list(names)):
        raise GeCoError(
            f"{origin} has {len(names)} classes ({', '.join(names)}), but MODEL.SEM_SEG_HEAD says "
            f"NUM_CLASSES {head.NUM_CLASSES} and CLASS_NAMES {list(head.CLASS_NAMES)}. Remove those two keys."
        )
    head.NUM_CLASSES, head.CLASS_NAMES = len(names), list(names)
