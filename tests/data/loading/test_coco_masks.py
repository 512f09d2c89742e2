"""Reading the COCO instance file for outliers."""

import pytest

from annotation_builders import make_coco_document, write_file
from geco.data.loading.coco import CocoMasks
from geco.errors import GeCoError


def test_a_validation_error_keeps_its_cause_and_remedy(tmp_path):
    document = make_coco_document([[[2, 2, 10, 2, 10, 10]]], (20, 20))
    document["images"].append(document["images"][0] | {"file_name": "b.png"})
    write_file(tmp_path / "annotations/instances_train2017.json", document)
    (tmp_path / "train2017").mkdir()
    with pytest.raises(GeCoError, match=r"have the same id 1\. Export again") as error:
        CocoMasks(tmp_path, split=None, known=[], min_image_size=0)
    assert "not a COCO instance file" not in str(error.value)
