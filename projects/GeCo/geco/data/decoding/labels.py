"""Decoding a label file to class indices, for training, evaluation and `check` alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from geco.data.decoding.image_file import ImageFile, Raster, apply_orientation
from geco.data.decoding.images import open_image
from geco.errors import GeCoError, format_truncated_list
from geco.utils.label_values import IGNORE, OUTLIER, Color

_BLACK: Color = (0, 0, 0)
_WHITE: Color = (255, 255, 255)
_COLOR_WEIGHTS = np.array([1 << 16, 1 << 8, 1])  # pack a color into one integer


@dataclass(frozen=True)
class LabelFileStats:
    """How one label file is encoded. Some errors are detectable only across the files of a dataset."""

    values: frozenset[int] = frozenset()  # that occur in the file; empty if it is read by color
    palette: tuple[tuple[int, Color], ...] = ()  # the color of each of `values`
    has_minimal_palette: bool = False  # it has no unused color, as PNG optimizers write it


def encode_runs(label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the length of each run in `label`, which has far fewer runs than pixels."""
    flat = label.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    return flat[starts], np.diff(starts, append=flat.size)


def require_label_format(file: ImageFile) -> None:
    if file.lossy_format:
        raise GeCoError(
            f"{file.path} is a {file.lossy_format} label: the compression changes values along every edge. "
            "Export the labels again as PNG; converting this file would keep the artifacts."
        )
    if file.num_pages > 1:
        raise GeCoError(
            f"{file.path} has {file.num_pages} pages, but a label must have one. If there is a page for each "
            "class, save the `argmax` over the pages as a grayscale PNG."
        )


def read_label_raster(path: Path, content: bytes | None = None) -> Raster:
    """Read the upright stored values of the label file `path`, or of `content` if set."""
    with open_image(path, content) as file:
        require_label_format(file)
        raster = file.decode_stored()
    band_count = raster.values.shape[2] - raster.has_alpha
    if raster.values.dtype.kind not in "iu":
        raise GeCoError(f"{path} holds floating-point pixels. Save its class values as integers.")
    if band_count not in (1, 3) and not raster.is_rgb:
        raise GeCoError(
            f"{path} has {band_count} bands, but a label must have one of values or three of colors. If "
            "there is a band for each class, save the `argmax` over the bands as a grayscale PNG."
        )
    return replace(raster, values=apply_orientation(raster.values, file.orientation))


@dataclass(frozen=True)
class LabelTable:
    """Maps the codes of a label file, which are values or colors, to class indices, OUTLIER or IGNORE."""

    values: Mapping[int, int]
    colors: Mapping[Color, int] = field(default_factory=dict)
    gray_is_value: bool = True  # three equal channels hold a value; false if classes declare colors
    default_index: int | None = None  # for a code that is not listed; None makes that an error
    description_file: Path | None = None  # the dataset.yaml that defines the table
    # The advice for an unknown code if there is no `description_file`.
    remedy: str = "Restore the publisher's label file, which holds ids; GeCo needs no conversion."
    background: int | None = None  # the index of the class of that name
    has_declared_colors: bool = False  # by a file other than dataset.yaml
    declares_255: bool = True  # false if 255 is ignored only by default

    def read(self, path: Path, content: bytes | None = None) -> tuple[np.ndarray, LabelFileStats]:
        """Read the label file `path`, or `content` if set, as (H, W) uint8 class indices."""
        raster = read_label_raster(path, content)
        values, palette = raster.values, raster.palette
        alpha = values[..., -1] if raster.has_alpha else None
        codes = values[..., 0] if values.shape[2] < 3 else values[..., :3]
        if palette is not None and (self.description_file or self.has_declared_colors):
            all_colors = _to_colors(palette)
            used_colors = {value: all_colors[value] for value in np.unique(encode_runs(codes)[0]).tolist()}
            is_minimal = {*all_colors} <= {*used_colors.values(), _BLACK}
            if erased := self._find_erased_entries(used_colors, palette[:, 3]):
                used_colors = {value: color for value, color in used_colors.items() if value not in erased}
                alpha = ~np.isin(codes, erased)
            if not self._is_color_coded(used_colors, is_minimal, path):
                stats = LabelFileStats(frozenset(used_colors), tuple(used_colors.items()), is_minimal)
                return self._translate_with_alpha(codes, alpha, path)[0], stats
            codes, alpha = palette[codes, :3], palette[codes, 3] if alpha is None else alpha
        elif raster.bits == 1 and palette is None and not self.gray_is_value and _WHITE in self.colors:
            # PNG optimizers save a color label that contains only black and white with one bit.
            black = self.colors.get(_BLACK, self.values.get(0))
            table = replace(self, colors=self.colors if black is None else {**self.colors, _BLACK: black})
            colors = cv2.cvtColor((codes ^ raster.is_inverted) * np.uint8(255), cv2.COLOR_GRAY2RGB)
            return table._translate_with_alpha(colors, alpha, path)[0], LabelFileStats()
        elif palette is None and (max_value := 1 if raster.bits == 1 else raster.max_value):
            codes = self._rescale_if_declared(codes, max_value)
        label, present_values = self._translate_with_alpha(codes, alpha, path)
        return label, LabelFileStats(present_values)

    def _rescale_if_declared(self, codes: np.ndarray, max_value: int) -> np.ndarray:
        """Scale `codes` from [0, max_value] to [0, 255] if only the scaled codes are declared.

        One bit does not record whether white was 1 or 255, and a PPM file's red is (max_value, 0, 0).
        """
        scaled = np.rint(np.arange(max_value + 1) * 255 / max_value).astype(np.uint8).take(codes, mode="clip")
        if codes.ndim == 3 and not (self.gray_is_value and (codes == codes[..., :1]).all()):
            is_declared = np.isin(codes @ _COLOR_WEIGHTS, [color @ _COLOR_WEIGHTS for color in self.colors])
            return codes if max_value <= 255 and is_declared.all() else scaled
        stored_values, scaled_values = ({*encode_runs(array)[0].tolist()} - {0} for array in (codes, scaled))
        indices = {self.values.get(value) for value in scaled_values}
        is_scaled = stored_values - self.values.keys() and None not in indices and indices != {IGNORE}
        return scaled if is_scaled and max_value <= 255 else codes

    def translate(self, codes: np.ndarray, path: Path) -> tuple[np.ndarray, frozenset[int]]:
        """Map (H, W) values or (H, W, 3) colors to class indices. Also return the values that occur."""
        if codes.ndim == 3 and codes.dtype != np.uint8:
            if self.gray_is_value and (codes == codes[..., :1]).all():
                codes = codes[..., 0]
            else:
                codes = (codes >> 8 if codes.max() > 255 else codes).astype(np.uint8)
        is_color = codes.ndim == 3
        packed = cv2.cvtColor(codes, cv2.COLOR_RGB2RGBA).view(np.uint32) if is_color else codes
        run_codes, run_lengths = encode_runs(packed)
        unique, inverse = np.unique(run_codes, return_inverse=True)
        present: list[Any] = _to_colors(unique.view(np.uint8).reshape(-1, 4)) if is_color else unique.tolist()
        indices = [self._get_index(code, self.default_index) for code in present]
        if None in indices:
            raise self._make_code_error([code for code in present if self._get_index(code) is None], path)
        if is_color:
            present = [color[0] for color in present if self.gray_is_value and color not in self.colors]
        if packed.dtype == np.uint8:
            lookup_table = np.zeros(256, np.uint8)
            lookup_table[unique] = np.array(indices, np.uint8)
            return cv2.LUT(codes, lookup_table), frozenset(present)
        label = np.repeat(np.array(indices, np.uint8)[inverse], run_lengths)
        return label.reshape(codes.shape[:2]), frozenset(present)

    def _translate_with_alpha(
        self, codes: np.ndarray, alpha: np.ndarray | None, path: Path
    ) -> tuple[np.ndarray, frozenset[int]]:
        """Translate only the visible pixels: an eraser sets `alpha` to 0, and leaves `codes` unchanged."""
        if alpha is None or alpha.all():
            return self.translate(codes, path)
        is_transparent, is_zero = alpha == 0, ~np.atleast_3d(codes).any(axis=-1)
        label, present_values = np.full(alpha.shape, IGNORE, np.uint8), frozenset[int]()
        if not is_transparent.all():
            visible_indices, present_values = self.translate(codes[~is_transparent][None], path)
            label[~is_transparent] = visible_indices[0]
        elif not is_zero.all() and (codes != codes[0, 0]).any():
            raise GeCoError(
                f"{path} is fully transparent, but its pixel values vary. If they are the label, save it "
                "without transparency; if it was erased, fill it with the background."
            )
        zero_index = self._get_index(_BLACK if codes.ndim == 3 else 0, self.default_index)
        if self.background is not None:
            label[is_transparent] = self.background
        if zero_index == IGNORE or (zero_index == 0 and self.background is None):
            label[is_transparent & is_zero] = zero_index  # never painted
        return label, present_values

    def _get_index(self, code: int | Color, default: int | None = None) -> int | None:
        if isinstance(code, int):
            return self.values.get(code, default)
        if code in self.colors:
            return self.colors[code]
        if self.gray_is_value and min(code) == max(code):
            return self.values.get(code[0], default)
        # If only values are declared, a color label would otherwise map to `default` throughout.
        return default if self.colors else None

    def _find_erased_entries(self, palette: Mapping[int, Color], alphas: np.ndarray) -> list[int]:
        """Return the transparent entries that hide a class color. Others are transparent only for display."""
        visible_colors = {color for value, color in palette.items() if alphas[value]} - {_BLACK}
        return [
            value
            for value, color in palette.items()
            if not alphas[value]
            and (color in visible_colors or self.colors.get(color) not in (None, self.values.get(value)))
        ]

    def _is_color_coded(self, palette: Mapping[int, Color], is_minimal: bool, path: Path) -> bool:
        """Return whether to read a palette label by color: PNG optimizers index colors in any order."""
        distinct_colors = set(palette.values())
        if len(distinct_colors) < len(palette):  # an optimizer repeats no color
            return False
        by_value = {value: self._get_index(value, self.default_index) for value in palette}
        by_color = {value: self._get_index(color) for value, color in palette.items()}
        conflicts = [
            value
            for value, index in by_color.items()
            if index not in (None, IGNORE) and by_value[value] not in (index, IGNORE)
        ]
        if not self.gray_is_value:
            colored_classes = set(self.colors.values()) - {IGNORE}
            has_mismatch = any(by_value[value] in colored_classes - {by_color[value]} for value in palette)
            # Black after the first entry is no evidence, because palettes are padded with it.
            informative_colors = {color for value, color in palette.items() if color != _BLACK or value == 0}
            return bool(conflicts or (is_minimal and has_mismatch and informative_colors & {*self.colors}))
        if not conflicts or None in by_color.values() or distinct_colors == {_BLACK}:
            return False
        if None in by_value.values():
            return True
        raise GeCoError(
            f"{path} is ambiguous: its palette gives the value {conflicts[0]} the color "
            f"{list(palette[conflicts[0]])}, which belongs to another class in {self.description_file}. If "
            "the colors are correct, save the labels as RGB; if the values are, save those as grayscale."
        )

    def _make_code_error(self, unknown: list[Any], path: Path) -> GeCoError:
        """Report the `unknown` values or colors of `path`, with their likely cause."""
        is_color = isinstance(unknown[0], tuple)
        is_gray = is_color and all(min(color) == max(color) for color in unknown)
        if is_gray and self.gray_is_value:
            return self._make_code_error([color[0] for color in unknown], path)
        key, codes = ("color", map(list, unknown)) if is_color else ("value", unknown)
        message = f"{path} holds label {key}s that no class has: {format_truncated_list(sorted(codes))}."
        if self.description_file is None:
            return GeCoError(f"{message} {self.remedy}")
        message += f" In {self.description_file}, assign each to a class with `{key}`, or to `ignore`."
        class_count = len({index for index in self.values.values() if index < OUTLIER})
        if is_gray:
            message += " If they are values in three equal channels, save the labels as grayscale."
        elif not is_color and class_count == 19 and all(19 <= value <= 34 for value in unknown):
            message += (
                " They look like Cityscapes label ids (0 to 33), but train ids (0 to 18) are declared: "
                "if so, write `classes: cityscapes_label_ids`."
            )
        elif unknown == [class_count]:
            message += " Values start at 0: if yours start at 1, the class for 0 is missing from the list."
        elif len(unknown) > 32:
            message += " So many suggest smoothed edges: use no anti-aliasing or bilinear resizing."
        return GeCoError(message)


def _to_colors(rgba: np.ndarray) -> list[Color]:
    return [(red, green, blue) for red, green, blue, _ in rgba.tolist()]
