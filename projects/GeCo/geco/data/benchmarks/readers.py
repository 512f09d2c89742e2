"""Dataset classes for the benchmarks that need more than a label table."""

import zipfile
import zlib
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from geco.data.benchmarks.layouts import FilePattern, get_datasets_root
from geco.data.dataset import Record
from geco.data.decoding.labels import LabelFileStats, read_label_raster
from geco.data.sources.file_dataset import FileDataset
from geco.data.sources.listing import Listing
from geco.errors import GeCoError

ACDC_URL = "https://acdc.vision.ee.ethz.ch"


class SynthiaDataset(FileDataset):
    """SYNTHIA, whose labels hold the class in the red channel and the instance in the green one."""

    def decode_label(self, record: Record) -> tuple[np.ndarray, LabelFileStats]:
        assert record.label is not None
        red = read_label_raster(record.label).values[..., 0]
        return self.table.translate(red, record.label)[0], LabelFileStats()


class HalfSizeDataset(FileDataset):
    """Mapillary as domain-generalization papers evaluate it: with both sides halved."""

    def read(self, record: Record) -> tuple[np.ndarray, np.ndarray | None]:
        image, label = super().read(record)
        image = _halve_size(image, Image.Resampling.BICUBIC)
        return image, None if label is None else _halve_size(label, Image.Resampling.NEAREST)


def _halve_size(pixels: np.ndarray, resampling: Image.Resampling) -> np.ndarray:
    height, width = pixels.shape[:2]
    return np.array(Image.fromarray(pixels).resize((max(1, width // 2), max(1, height // 2)), resampling))


class AcdcPocDataset(FileDataset):
    """ACDC-POC, whose images are rebuilt PNGs or, as published, `.npz` differences from ACDC frames."""

    @cached_property
    def _acdc_frames(self) -> Listing:
        return FilePattern("rgb_anon", r"\w+/val/.+/(.+_rgb_anon)").find_files(get_datasets_root() / "acdc")

    def resolve_image_path(self, path: Path) -> Path:
        if path.suffix != ".npz":
            return path
        frame = "".join(path.stem.partition("_rgb_anon")[:2])
        if frame not in self._acdc_frames:
            raise GeCoError(
                f"{path} is a difference from the ACDC frame {frame}.png, which is not under "
                f"{get_datasets_root() / 'acdc'}. Download rgb_anon_trainvaltest.zip from "
                f"{ACDC_URL} and unzip it there."
            )
        return Path(self._acdc_frames[frame][0])

    def check_headers(self, record: Record) -> bool:
        if record.image.suffix == ".npz" and not zipfile.is_zipfile(record.image):
            raise GeCoError(f"{record.image} is truncated or damaged. Download it again.")
        return super().check_headers(record)

    def read_image(self, path: Path) -> np.ndarray:
        frame = super().read_image(self.resolve_image_path(path))
        if path.suffix != ".npz":
            return frame
        try:
            with open(path, "rb") as file:
                difference = np.load(file, allow_pickle=False)["img"]
        except (OSError, EOFError, ValueError, LookupError, zipfile.BadZipFile, zlib.error) as error:
            raise GeCoError(f"{path} is truncated or damaged ({error}). Download it again.") from error
        if difference.shape != frame.shape:
            raise GeCoError(
                f"{path} has shape {difference.shape}, but its frame {self.resolve_image_path(path)} has "
                f"{frame.shape}. Restore both files as they were published."
            )
        return frame + difference.astype(np.uint8)  # the sum must wrap around; clipping would corrupt it
