"""`geco calibrate`."""

import logging
from pathlib import Path

import numpy as np

from geco.anomaly import calibration
from geco.anomaly.fit import Example
from geco.checkpoint import Checkpoint, resolve_test_config, uses_fallback_score
from geco.commands.arguments import (
    OneOrMore,
    PathLike,
    command,
    get_checkpoint_id,
    merge_arguments,
    parse_path,
    parse_paths,
)
from geco.commands.inputs import find_sources
from geco.config import (
    KEYS,
    NOVELTY,
    Overrides,
    Role,
    convert_to_dict,
    flatten_config,
    override_config,
    unflatten_config,
)
from geco.data import read_masked_image, resolve_intensity_mapping, sample_evenly
from geco.errors import GeCoError
from geco.inference.segmenter import Segmenter
from geco.utils.io import open_manifest
from geco.utils.label_values import IGNORE

logger = logging.getLogger(__name__)

_RATE, _SCORE = "TEST.FALSE_ALARM_RATE", "TEST.ANOMALY_SCORE"
_MAX_IMAGES = 200


@command
def calibrate(
    checkpoint: PathLike,
    images: OneOrMore,
    output: PathLike,
    *,
    scale: float | None = None,
    overwrite: bool = False,
    device: str | None = None,
    overrides: Overrides = (),
) -> None:
    """Write a copy of `checkpoint` whose anomaly thresholds are calibrated on `images`.

    Args:
        images: unlabeled files or directories from the target domain, without unknown objects.
        scale: the scale that prediction will use.
        overrides: TEST.FALSE_ALARM_RATE, and test-time keys. The copy stores all but the sizes.
    """
    path, output = parse_path(checkpoint, "The checkpoint"), parse_path(output, "--output")
    sources = find_sources(parse_paths(images, "An image"))
    if videos := [source.path for source in sources if source.is_video]:
        raise GeCoError(f"{videos[0]} is a video. Calibrate on images, such as ten of its frames.")
    paths, input_id = [source.path for source in sources], get_checkpoint_id(path, output)
    with open_manifest(output.parent, "calibrate", overwrite, output.name) as manifest:
        manifest.check_writable({output: input_id}, [path, *paths])

        stored, values = Checkpoint.load(path), merge_arguments(overrides, device, scale)
        if len(paths) < (1 if stored.novelty else 2):
            raise GeCoError(f"Calibrating {path} takes at least two images, and ten or more are better.")
        # A test config rejects the rate, and the novelty score until it is fitted.
        calibrated = {_SCORE: NOVELTY} if uses_fallback_score(stored) else {}
        calibrated |= {key: values.pop(key) for key in (_RATE, _SCORE) if key in values}
        cfg = override_config(resolve_test_config(stored, values), calibrated)
        segmenter, sample = Segmenter.from_checkpoint(stored, cfg), sample_evenly(paths, _MAX_IMAGES)
        mapping = resolve_intensity_mapping(segmenter.intensity_mapping, paths)

        def read_example(image_path: Path) -> Example:
            image = read_masked_image(image_path, mapping)
            label = None if image.nodata is None else image.nodata * np.uint8(IGNORE)
            return Example(image.pixels, label, has_classes=False)

        fitted, held_out = ([], sample) if stored.novelty else (sample[::2], sample[1::2])
        split = calibration.CalibrationImages(read_example, fitted, held_out, is_target_domain=True)
        result = calibration.calibrate(stored, segmenter.torch_backend.network, segmenter, split)
        if not result.unknown_thresholds:
            raise GeCoError(
                f"Every pixel is no-data in {sample[0]} and any other image. Pass images with data."
            )
        # The scale is not stored, since a fine-tuning run starts from the trained one.
        keys = {*calibrated, *(key for key in values if not KEYS[key].role & (Role.SCALE | Role.MACHINE))}
        changed = {key: value for key, value in flatten_config(convert_to_dict(cfg)) if key in keys}
        result.config = unflatten_config(dict(flatten_config(stored.config)) | changed)
        manifest.write_files({output: result.to_bytes()}, input_id)
    logger.info(
        "Wrote %s, from %d of %d images. It marks up to %g%% of such pixels as unknown, by the score %s.",
        *(output, len(sample), len(paths), 100 * cfg.TEST.FALSE_ALARM_RATE, cfg.TEST.ANOMALY_SCORE),
    )
