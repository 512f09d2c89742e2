"""`geco predict`. The model runs in the main thread, while other threads decode inputs and write outputs."""

import json
import logging
import os
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from geco.commands.arguments import OneOrMore, PathLike, command, merge_arguments, parse_path, parse_paths
from geco.commands.inputs import RESULT_DIRECTORIES, Source, find_sources
from geco.config import Overrides
from geco.data import MaskedImage, read_masked_image, resolve_intensity_mapping
from geco.data.decoding.geotiff import encode_geotiff_labels, read_georeference
from geco.data.decoding.video import Frame, VideoReader
from geco.errors import GeCoError
from geco.inference.segmentation import Segmentation
from geco.inference.segmenter import Segmenter
from geco.utils.console import track_progress
from geco.utils.io import InputId, OutputManifest, open_manifest, require_writable
from geco.utils.prefetch import prefetch, read_ahead
from geco.visualization.encoding import encode_image, encode_labels, encode_scores
from geco.visualization.overlays import draw_overlay, find_label_values
from geco.visualization.video import open_video_writer

logger = logging.getLogger(__name__)


@command
def predict(
    checkpoint: PathLike,
    inputs: OneOrMore,
    output: PathLike,
    *,
    anomaly: bool = False,
    overlays_only: bool = False,
    every: int = 1,
    scale: float | None = None,
    overwrite: bool = False,
    device: str | None = None,
    overrides: Overrides = (),
) -> None:
    """Segment images, directories and videos into `output`. Unreadable files raise after the rest are done.

    Args:
        anomaly: also write anomaly scores, and mark and list unknown regions.
        overlays_only: write no labels and no score maps.
        every: segment only the video frames whose index is a multiple of this.
        scale: resize images by this factor for the model, with no size limit.
        overrides: test-time config values by dotted key.
    """
    if not isinstance(every, int) or every < 1:
        raise GeCoError(f"`every` is {every!r}, but must be a positive integer.")
    sources = find_sources(parse_paths(inputs, "An input"))
    with open_manifest(parse_path(output, "--output"), "predict", overwrite) as manifest:
        layout = _OutputLayout(manifest, sources, anomaly, overlays_only)
        layout.check_writable(sources)
        overrides = merge_arguments(overrides, device, scale)
        segmenter = Segmenter.load(parse_path(checkpoint, "The checkpoint"), overrides=overrides)
        if anomaly and segmenter.threshold is None:
            logger.warning("%s has no threshold, so no region is marked unknown.", checkpoint)
        job = _PredictionJob(segmenter, layout)
        job.process_images([source for source in sources if not source.is_video])
        for source in sources:
            if source.is_video:
                try:
                    job.process_video(source, every)
                except GeCoError as error:
                    job.record_error(error)
    logger.info("Segmented %d of %d files into %s", len(sources) - len(job.errors), len(sources), output)
    if job.errors:
        raise GeCoError(f"{len(job.errors)} of {len(sources)} files failed. First error: {job.errors[0]}")


class _OutputLayout:
    """The output paths of `sources` in the directory of `manifest`."""

    def __init__(
        self, manifest: OutputManifest, sources: Sequence[Source], with_anomaly: bool, overlays_only: bool
    ) -> None:
        self.manifest, self.with_anomaly, self.overlays_only = manifest, with_anomaly, overlays_only
        self.georeferences = {source: tags for source in sources if (tags := read_georeference(source.path))}

    def get_paths(self, source: Source) -> dict[str, Path]:
        """Return paths by result directory, and `geotiff` in `labels`. A video's labels are not included."""
        suffixes = {} if source.is_video or self.overlays_only else {"labels": ".png"}
        suffixes["overlays"] = ".mp4" if source.is_video else ".jpg"
        if self.with_anomaly:
            suffixes["regions"] = ".jsonl" if source.is_video else ".json"
        if self.with_anomaly and not self.overlays_only:
            suffixes |= {"responses": suffixes["overlays"]} | ({} if source.is_video else {"anomaly": ".npy"})
        directory = self.manifest.directory
        paths = {kind: directory / kind / (source.name + suffix) for kind, suffix in suffixes.items()}
        if "labels" in paths and source in self.georeferences:
            paths["geotiff"] = paths["labels"].with_suffix(".tif")
        return paths

    def get_frame_path(self, source: Source, index: int) -> Path:
        return self.manifest.directory / "labels" / source.name / f"{index:06d}.png"

    def list_frame_paths(self, source: Source) -> list[Path]:
        """Return the existing label files of the frames of `source`, if this command writes any."""
        if self.overlays_only or not source.is_video:
            return []
        matches = self.get_frame_path(source, 0).parent.glob("[0-9]" * 6 + "*.png")
        return sorted(path for path in matches if path.stem.isdecimal())

    def check_writable(self, sources: Sequence[Source]) -> None:
        directories = [self.manifest.directory / name for name in RESULT_DIRECTORIES]
        real_directories = {Path(os.path.realpath(directory)) for directory in directories}
        targets: dict[Path, InputId] = {}
        for source in sources:
            if not real_directories.isdisjoint(Path(os.path.realpath(source.path)).parents):
                raise GeCoError(f"The input {source.path} is in a result directory. Choose another --output.")
            if source.is_video and not self.overlays_only:
                require_writable([self.get_frame_path(source, 0)])
            targets |= dict.fromkeys(self.get_paths(source).values(), source.path)
            targets |= dict.fromkeys(self.list_frame_paths(source), source.path)
        self.manifest.check_writable(targets)
        if self.manifest.overwrite or self.manifest.path.exists():
            return
        for directory in filter(os.path.isdir, directories):
            if path := next(directory.iterdir(), None):  # such as a dataset's ground truth
                raise GeCoError(
                    f"{directory} contains files that `geco predict` did not write, such as {path.name}, and "
                    "results would be mixed with them. Pass --overwrite or another --output."
                )


class _LabelResult(NamedTuple):
    image: np.ndarray
    labels: np.ndarray


_Result = _LabelResult | Segmentation


class _PredictionJob:
    def __init__(self, segmenter: Segmenter, layout: _OutputLayout) -> None:
        self.segmenter, self.layout, self.manifest = segmenter, layout, layout.manifest
        self.errors: list[GeCoError] = []

    def record_error(self, error: GeCoError) -> None:
        logger.error("%s", error)
        self.errors.append(error)

    def process_images(self, sources: Sequence[Source]) -> None:
        paths = [source.path for source in sources]
        intensity_mapping = resolve_intensity_mapping(self.segmenter.intensity_mapping, paths)
        thread_count = 1 if self.segmenter.device.type == "cpu" else 3  # readers, and as many writers

        def read_image(path: Path) -> MaskedImage | None:
            try:
                return read_masked_image(path, intensity_mapping)
            except GeCoError as error:
                self.record_error(error)
                return None

        def iterate_results() -> Generator[tuple[Source, _Result]]:
            images = prefetch(read_image, paths, thread_count)
            for source, image in track_progress(zip(sources, images, strict=True), "Images", len(sources)):
                if image is not None:
                    yield source, self._segment_image(image)

        with closing(iterate_results()) as results:
            for _ in prefetch(lambda item: self._write_image(*item), results, thread_count):
                pass

    def process_video(self, source: Source, every: int) -> None:
        video = VideoReader(source.path, self.segmenter.intensity_mapping, every)
        paths = self.layout.get_paths(source)
        legend_values: set[int] = set()  # accumulated, since a legend that shrank would flicker
        with ExitStack() as stack:
            partial_paths = stack.enter_context(self.manifest.stage_files(paths.values(), source.path))
            regions_path = paths.pop("regions", None)
            regions_file = (
                stack.enter_context(partial_paths[regions_path].open("w")) if regions_path else None
            )
            writers = {
                kind: stack.enter_context(open_video_writer(partial_paths[path], video.frame_rate / every))
                for kind, path in paths.items()
            }

            def write_frame(index: int, frame: Frame, result: _Result) -> None:
                if not self.layout.overlays_only:
                    label_path = self.layout.get_frame_path(source, index)
                    self.manifest.write_files({label_path: self._encode_labels(result)}, source.path)
                writers["overlays"](frame._replace(pixels=self._draw_overlay(result, legend_values)))
                if isinstance(result, Segmentation):
                    print(_format_regions(result, frame=index, seconds=float(frame.start)), file=regions_file)
                    if "responses" in writers:
                        writers["responses"](frame._replace(pixels=self._draw_heatmap(result)))

            total = video.frame_count and -(-video.frame_count // every)
            frames = enumerate(track_progress(read_ahead(video), source.path.name, total))
            results = (
                (i * every, frame, self._segment_image(MaskedImage(frame.pixels))) for i, frame in frames
            )
            # A single writer thread preserves the frame order.
            written_count = sum(1 for _ in prefetch(lambda item: write_frame(*item), results, buffer_size=1))
        # Frames of an earlier run would be mistaken for results of this one.
        indices = range(0, written_count * every, every)
        stale_paths = [path for path in self.layout.list_frame_paths(source) if int(path.stem) not in indices]
        self.manifest.write_files({}, source.path, removed_paths=stale_paths)
        video.require_complete()

    def _segment_image(self, image: MaskedImage) -> _Result:
        if self.layout.with_anomaly:
            return self.segmenter(image)
        return _LabelResult(image.pixels, self.segmenter.labels(image))

    def _write_image(self, source: Source, result: _Result) -> None:
        encoders = {
            "labels": lambda: self._encode_labels(result),
            "geotiff": lambda: encode_geotiff_labels(
                result.labels, self.segmenter.colors, self.layout.georeferences[source]
            ),
            "overlays": lambda: encode_image(self._draw_overlay(result, set()), ".jpg"),
        }
        if isinstance(result, Segmentation):
            encoders["anomaly"] = lambda: encode_scores(result.anomaly)
            encoders["responses"] = lambda: encode_image(self._draw_heatmap(result), ".jpg")
            encoders["regions"] = lambda: f"{_format_regions(result)}\n".encode()
        try:
            contents = {path: encoders[kind]() for kind, path in self.layout.get_paths(source).items()}
            self.manifest.write_files(contents, source.path)
        except GeCoError as error:  # an earlier result was modified since `check_writable`
            self.record_error(error)

    def _encode_labels(self, result: _Result) -> bytes:
        return encode_labels(result.labels, self.segmenter.classes, self.segmenter.colors)

    def _draw_overlay(self, result: _Result, legend_values: set[int]) -> np.ndarray:
        """Draw `result`, and add its label values to `legend_values` in place."""
        unknown = result.region_mask if isinstance(result, Segmentation) and result.regions else None
        legend_values |= find_label_values(result.labels, unknown)
        return draw_overlay(result.image, result.labels, self.segmenter.legend, legend_values, unknown)

    def _draw_heatmap(self, result: Segmentation) -> np.ndarray:
        return self.segmenter.draw_heatmap(result.anomaly, result.labels)


def _format_regions(result: Segmentation, **fields: float) -> str:
    """Return `fields` and the regions of `result` as one line of JSON."""
    return json.dumps(fields | {"regions": [asdict(region) for region in result.regions]})
