"""Text and legends as RGB arrays, fast enough for every video frame."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from geco.utils.console import escape_surrogates
from geco.utils.label_values import Color

BACKGROUND_COLOR: Color = (24, 26, 31)
_TEXT_COLOR: Color = (236, 238, 242)

LegendEntry = tuple[str, Color]  # a name and its color


def make_canvas(height: int, width: int) -> np.ndarray:
    return np.array(Image.new("RGB", (width, height), BACKGROUND_COLOR))


def draw_caption(text: str, font_size: int, width: int) -> np.ndarray:
    """Draw `text` centered on one line. Truncate its start to fit `width`: paths differ most at the end."""
    text = escape_surrogates(text)
    font = _load_font(text, font_size)
    while len(text) > 2 and font.getlength(text) > width:
        text = "…" + text[2:]
    line = Image.new("RGB", (width, 2 * font_size), BACKGROUND_COLOR)
    ImageDraw.Draw(line).text((width / 2, font_size), text, _TEXT_COLOR, font, anchor="mm")
    return np.asarray(line)


def draw_legend(entries: Sequence[LegendEntry], font_size: int, width: int) -> np.ndarray:
    """Draw a named color swatch for each of `entries`, wrapped at `width`."""
    lines: list[np.ndarray] = []
    left = 0
    for name, color in entries:
        swatch = _draw_swatch(name, color, font_size)[:, :width]
        if not lines or left + swatch.shape[1] > width:
            lines.append(make_canvas(swatch.shape[0], width))
            left = 0
        lines[-1][:, left : left + swatch.shape[1]] = swatch
        left += swatch.shape[1]
    return np.vstack(lines) if lines else make_canvas(0, width)


@lru_cache(512)
def _draw_swatch(name: str, color: Color, font_size: int) -> np.ndarray:
    font, margin = _load_font(name, font_size), font_size // 3
    side, text_left = font_size + margin, font_size + 2 * margin + 1
    swatch = Image.new(
        "RGB", (text_left + int(font.getlength(name)) + 2 * margin, side + margin), BACKGROUND_COLOR
    )
    draw = ImageDraw.Draw(swatch)
    draw.rectangle((margin, margin, side - 1, side - 1), color, outline=(110, 114, 122))
    draw.text((text_left, swatch.height / 2), name, _TEXT_COLOR, font, anchor="lm")
    return np.asarray(swatch)


def _load_font(text: str, size: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's bundled font or, if it lacks a glyph of `text`, an installed one that has all."""
    default = font_manager.findfont("DejaVu Sans")
    if not _has_glyphs(default, text):
        installed = sorted(font_manager.fontManager.ttflist, key=lambda entry: entry.style != "normal")
        files = (entry.fname for entry in installed if "Last Resort" not in entry.name)  # it has only boxes
        return ImageFont.truetype(next((file for file in files if _has_glyphs(file, text)), default), size)
    return ImageFont.truetype(default, size)


def _has_glyphs(font_file: str, text: str) -> bool:
    font = font_manager.get_font(font_file)
    return all(font.get_char_index(ord(character)) for character in text)
