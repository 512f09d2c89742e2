"""The messages for a document that violates its pydantic schema."""

from typing import Literal

import pytest

from geco.config.validation import Bands, Document, IntensityRange, Text, validate_document
from geco.errors import GeCoError


class Example(Document):
    name: Text
    bands: Bands | None = None
    range: IntensityRange | None = None
    orientation: Literal["shown", "stored"] = "shown"


def test_text_is_converted():
    example = validate_document(Example, {"name": 7, "bands": "2", "range": "[0, 4095]"}, "a.yaml")
    assert (example.name, example.bands, example.range) == ("7", [2], [0, 4095])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "the key `name` is missing"),
        ({"nme": "a"}, "unknown key `nme`. Did you mean `name`"),
        ({"name": "a", "bands": [1, 2]}, r"`bands` is \[1, 2\], but must be a list of 1 or 3 values"),
        ({"name": "a", "range": [5, 1]}, "`range` .* a low value and then a higher one"),
        ({"name": "a", "orientation": "up"}, "`orientation` is 'up', but must be one of shown, stored"),
        ([], "the content .* must be a mapping"),
    ],
)
def test_an_error_names_the_file_and_the_key(data, message):
    with pytest.raises(GeCoError, match=f"^a.yaml: {message}"):
        validate_document(Example, data, "a.yaml")
