"""The implementation of `demo.py`: predictions drawn by Detectron2's `Visualizer`."""

import glob
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from detectron2.data import Metadata
from detectron2.utils.visualizer import Visualizer

from geco.commands.arguments import PathLike, command, parse_path
from geco.commands.inputs import INPUT_SUFFIXES, Source, find_sources
from geco.config import Overrides
from geco.data import MaskedImage, read_masked_image, resolve_intensity_mapping
from geco.data.decoding.video import VideoReader
from geco.errors import GeCoError
from geco.inference.segmenter import Segmenter
from geco.utils.console import track_progress
from geco.utils.io import OutputManifest, open_manifest
from geco.visualization.encoding import ENCODABLE_SUFFIXES, encode_image
from geco.visualization.video import CONTAINERS, open_video_writer

logger = logging.getLogger(__name__)


@command
def visualize(
    checkpoint: PathLike, patterns: Sequence[str], output: PathLike, overwrite: bool, overrides: Overrides
) -> None:
    """Draw the files that `patterns` name or match. `output` is a directory or, for one input, a file."""
    sources = find_sources([path for pattern in patterns for path in _expand_pattern(pattern)])
    output = parse_path(output, "--output")
    targets = _plan_targets(sources, output)
    directory, file_name = (output.parent, output.name) if output in targets else (output, "")
    with open_manifest(directory, "demo", overwrite, file_name) as manifest:
        input_paths = {target: source.path for target, source in targets.items()}
        manifest.check_writable(input_paths, input_paths.values())
        segmenter = Segmenter.load(parse_path(checkpoint, "MODEL.WEIGHTS"), overrides=overrides)
        _draw_predictions(segmenter, targets, manifest)


def _draw_predictions(segmenter: Segmenter, targets: Mapping[Path, Source], manifest: OutputManifest) -> None:
    image_paths = [source.path for source in targets.values() if not source.is_video]
    intensity_mapping = resolve_intensity_mapping(segmenter.intensity_mapping, image_paths)
    names = [name.replace("$", r"\$") for name in segmenter.classes]  # Matplotlib reads $...$ as a formula
    metadata = Metadata(stuff_classes=names, stuff_colors=segmenter.colors)

    def draw_prediction(image: MaskedImage) -> np.ndarray:
        return Visualizer(image.pixels, metadata).draw_sem_seg(segmenter.labels(image)).get_image()

    for target, source in targets.items():
        if source.is_video:
            video = VideoReader(source.path, segmenter.intensity_mapping)
            with (
                manifest.stage_files([target], source.path) as partial_paths,
                open_video_writer(partial_paths[target], video.frame_rate, target.suffix) as append_frame,
            ):
                for frame in track_progress(video, source.path.name, video.frame_count):
                    append_frame(frame._replace(pixels=draw_prediction(MaskedImage(frame.pixels))))
            video.require_complete()
        else:
            image = draw_prediction(read_masked_image(source.path, intensity_mapping))
            manifest.write_files({target: encode_image(image, target.suffix)}, source.path)
        logger.info("Wrote %s", target)


def _expand_pattern(pattern: str) -> list[Path]:
    path = parse_path(pattern, "An input")
    return [path] if os.path.lexists(path) else sorted(map(Path, glob.glob(str(path)))) or [path]


def _plan_targets(sources: Sequence[Source], output: Path) -> dict[Path, Source]:
    """Return the source of each output file."""
    if os.path.isdir(output) or output.suffix.lower() not in INPUT_SUFFIXES:
        return {output / (source.name + _select_suffix(source)): source for source in sources}
    if len(sources) > 1:
        raise GeCoError(f"--output {output} is one file, for {len(sources)} inputs. Pass a directory.")
    if output.suffix.lower() not in (suffixes := CONTAINERS if sources[0].is_video else ENCODABLE_SUFFIXES):
        raise GeCoError(
            f"Cannot write {sources[0].path} as {output}. Use a directory or one of {', '.join(suffixes)}."
        )
    return {output: sources[0]}


def _select_suffix(source: Source) -> str:
    if source.is_video:
        return ".mp4"
    return source.path.suffix if source.path.suffix.lower() in ENCODABLE_SUFFIXES else ".jpg"
