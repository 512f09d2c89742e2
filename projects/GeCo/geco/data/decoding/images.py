"""Opening image files, and decoding them to upright 8-bit RGB."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, UnidentifiedImageError

from geco.data.decoding.image_file import ImageFile, apply_orientation
from geco.data.decoding.intensity import IntensityMapping, warn_once_per_directory
from geco.data.decoding.pillow_file import FORMATS, PillowFile
from geco.errors import GeCoError

TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", *TIFF_SUFFIXES, ".webp"),
)
MAX_PIXELS = 120_000_000
_TOO_LARGE = f"more than the limit of {MAX_PIXELS // 10**6} megapixels. Downscale it or split it into tiles."
_DEFAULT_MAPPING = IntensityMapping()


@dataclass(frozen=True, eq=False)
class MaskedImage:
    pixels: np.ndarray  # (H, W, 3) uint8 RGB
    nodata: np.ndarray | None = None  # (H, W) bool, true without data; None if every pixel has data


def read_image(path: str | Path, mapping: IntensityMapping = _DEFAULT_MAPPING) -> np.ndarray:
    """Read `path` as an upright (H, W, 3) uint8 RGB array, without its alpha channel."""
    return read_masked_image(path, mapping).pixels


def read_masked_image(path: str | Path, mapping: IntensityMapping = _DEFAULT_MAPPING) -> MaskedImage:
    with open_image(Path(path)) as file:
        return decode_masked_image(file, mapping)


def to_rgb(image: Image.Image, mapping: IntensityMapping = _DEFAULT_MAPPING) -> np.ndarray:
    """Convert a Pillow `image` to the array that `read_image` returns for its file."""
    return to_masked_image(image, mapping).pixels


def to_masked_image(image: Image.Image, mapping: IntensityMapping = _DEFAULT_MAPPING) -> MaskedImage:
    # Pillow scrambles an uncompressed TIFF with a transposing orientation, and truncates 16-bit color.
    is_unchanged = getattr(image, "tile", None) or (image.format == "TIFF" and image.readonly)
    path = Path(getattr(image, "filename", ""))
    if image.format in ("TIFF", "PNG", "PPM") and is_unchanged and image.tell() == 0 and path.is_file():
        return read_masked_image(path, mapping)
    with _translate_errors("The image"):
        return decode_masked_image(PillowFile(image), mapping)


@contextmanager
def open_image(path: Path, content: bytes | None = None) -> Iterator[ImageFile]:
    """Read the header of `path`, or of `content` if set. Errors, in decoding too, become a GeCoError."""
    with _translate_errors(path), ExitStack() as stack:
        stream = stack.enter_context(open(path, "rb")) if content is None else io.BytesIO(content)
        file = _open_stream(stream, path, stack)
        height, width = file.stored_size
        if height * width > MAX_PIXELS:
            raise GeCoError(f"{path} is {width}×{height}, {_TOO_LARGE}")
        yield file


def _open_stream(stream: BinaryIO, path: Path, stack: ExitStack) -> ImageFile:
    signature = stream.read(12)
    stream.seek(0)
    # tifffile and pillow_heif are slow to import, and most jobs need neither.
    if signature.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        import tifffile

        from geco.data.decoding.tiff_file import TiffFile

        return TiffFile(stack.enter_context(tifffile.TiffFile(stream, name="image.tif")), path)
    formats = list(FORMATS)
    if signature[4:8] == b"ftyp":
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats.append("HEIF")
    image = stack.enter_context(Image.open(stream, formats=formats))
    return PillowFile(image, None if isinstance(stream, io.BytesIO) else path)


def decode_masked_image(file: ImageFile, mapping: IntensityMapping) -> MaskedImage:
    raster = file.decode(mapping.bands)
    if not raster.bands and isinstance(file.path, Path) and file.num_pages > 1:
        warn_once_per_directory(file.path, f"has {file.num_pages} pages or frames, and the first is read.")
    pixels = apply_orientation(mapping.to_rgb(raster, file.path), file.orientation)
    nodata = None if raster.nodata is None else apply_orientation(raster.nodata, file.orientation)
    return MaskedImage(pixels, nodata)


def decode_nodata(file: ImageFile, mapping: IntensityMapping) -> np.ndarray | None:
    """Return the upright no-data mask. The samples are decoded only if the header allows for one."""
    nodata = file.decode(mapping.bands).nodata if file.may_have_nodata else None
    return None if nodata is None else apply_orientation(nodata, file.orientation)


@contextmanager
def _translate_errors(path: object) -> Iterator[None]:
    try:
        yield
    except GeCoError, MemoryError, ImportError:
        raise
    except Image.DecompressionBombError as error:
        raise GeCoError(f"{path} has {_TOO_LARGE}") from error
    except UnidentifiedImageError as error:
        raise GeCoError(
            f"{path} is truncated, or is not a PNG, JPEG, TIFF, HEIC, AVIF, WebP, BMP, GIF or PPM image. "
            "Copy it again, or save it in one of these formats."
        ) from error
    except Exception as error:  # the decoders raise a dozen exception types
        if isinstance(error, OSError) and error.filename:
            message = f"{path} cannot be opened: {error.strerror}. Check the path and its permissions."
            raise GeCoError(message) from error
        raise GeCoError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error
