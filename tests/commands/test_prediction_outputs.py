"""What `predict`, `compare` and `calibrate` write for rasters, datasets and uncalibrated checkpoints."""

from dataclasses import replace

import cv2
import matplotlib
import numpy as np
import pytest
import tifffile

from geco import Segmenter, predict
from geco.checkpoint import Checkpoint
from geco.commands.calibrate import calibrate
from geco.commands.compare import compare
from geco.errors import GeCoError
from prediction_builders import load_image, make_scene, save_image

SIZE = (96, 384)  # the width of a panel of `compare`
GEO_TAGS = [
    (33550, "d", 3, (0.5, 0.5, 0.0)),
    (33922, "d", 6, (0.0, 0.0, 0.0, 500000.0, 4100000.0, 0.0)),
    (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1026, 34737, 8, 0, 3072, 0, 1, 32633)),
    (34737, "s", 0, "UTM 33N|"),
]


def get_panel(grid, column):
    left = 6 + column * (SIZE[1] + 6)
    return grid[30 : 30 + SIZE[0], left : left + SIZE[1]]


def write_dataset(directory, image, **tiff_options):
    save_image(directory / "labels/a.png", np.zeros(SIZE, np.uint8))
    (directory / "images").mkdir()
    tifffile.imwrite(directory / "images/a.tif", image, **tiff_options)
    (directory / "dataset.yaml").write_text("classes: [road]")
    return directory


def write_nodata_dataset(directory):
    """The left 100 columns have no data."""
    image = make_scene(0, SIZE)[0].clip(1)
    image[:, :100] = 0
    return write_dataset(directory, image, extratags=[(42113, "s", 0, "0")])


def write_checkpoint(source, path, **changes):
    replace(Checkpoint.load(source), **changes).save(path)
    return path


@pytest.mark.parametrize(("byte_order", "orientation"), [("<", 1), (">", 6)])
def test_geotiff_gets_a_georeferenced_label(micro_checkpoint, tmp_path, byte_order, orientation):
    (tmp_path / "in").mkdir()
    alpha = np.full((96, 160), 255, np.uint8)
    alpha[:10, :30] = 0
    image = np.dstack([make_scene()[0], alpha])
    tags = [*GEO_TAGS, (274, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "in/a.b.tif", image, byteorder=byte_order, extratags=tags)
    tifffile.imwrite(tmp_path / "in/plain.tif", image)
    predict(micro_checkpoint, tmp_path / "in", tmp_path / "out")

    assert {path.name for path in (tmp_path / "out/labels").iterdir()} == {"a.b.png", "a.b.tif", "plain.png"}
    with tifffile.TiffFile(tmp_path / "out/labels/a.b.tif") as tiff:
        page, labels = tiff.pages.first, tiff.asarray()
        assert [page.tags[code].value for code, *_ in GEO_TAGS] == [tag[-1] for tag in GEO_TAGS]
        assert (page.nodata, page.tags["Orientation"].value) == (255, orientation)
    np.testing.assert_array_equal(labels == 255, alpha == 0)
    np.testing.assert_array_equal(
        np.rot90(labels, -1 if orientation == 6 else 0), load_image(tmp_path / "out/labels/a.b.png")
    )


@pytest.mark.parametrize("anomaly", [False, True])
def test_predict_marks_nodata_and_skips_masks(micro_checkpoint, tmp_path, anomaly):
    thresholds = {"unknown_thresholds": {"novelty": -99.0}, "typical_scores": {"novelty": -100.0}}
    checkpoint = write_checkpoint(micro_checkpoint, tmp_path / "model.pth", **thresholds)
    predict(checkpoint, write_nodata_dataset(tmp_path / "data"), tmp_path / "out", anomaly=anomaly)
    (label_path,) = (tmp_path / "out/labels").rglob("*.png")
    assert ((load_image(label_path) == 255) == (np.arange(SIZE[1]) < 100)).all()
    if anomaly:
        assert '"box": [100, 0, 384, 96]' in (tmp_path / "out/regions/images/a.json").read_text()


def test_compare_draws_nodata_as_ignored(micro_checkpoint, tmp_path):
    compare(micro_checkpoint, write_nodata_dataset(tmp_path / "my/set"), tmp_path)
    prediction = get_panel(load_image(tmp_path / "my_set.png"), 2)
    assert ((prediction == 0).all(-1) == (np.arange(SIZE[1]) < 100)).all()


@pytest.mark.parametrize("has_novelty", [True, False])
def test_calibrate_skips_nodata_and_masks(micro_checkpoint, tmp_path, has_novelty):
    data = write_nodata_dataset(tmp_path / "data")
    (data / "images/b.tif").write_bytes((data / "images/a.tif").read_bytes())
    changes = {} if has_novelty else {"novelty": {}}
    calibrate(
        write_checkpoint(micro_checkpoint, tmp_path / "in.pth", **changes), data, tmp_path / "model.pth"
    )
    segmenter = Segmenter.load(tmp_path / "model.pth")
    threshold, segmenter.threshold = segmenter.threshold, None
    scores = segmenter(data / "images/a.tif").anomaly[:, 100:]
    expected = np.quantile(scores, [0.5, 1 - segmenter.cfg.TEST.FALSE_ALARM_RATE], method="higher")
    assert [segmenter.typical_score, threshold] == pytest.approx(expected, rel=1e-5)


def test_16_bit_files_use_one_intensity_mapping(micro_checkpoint, tmp_path):
    """Alone, the first file would be read as 10-bit."""
    gray = make_scene()[0][..., 0]
    for name, pixels in {"dark": gray // 4, "bright": gray}.items():
        save_image(tmp_path / f"8/{name}.png", pixels)
        save_image(tmp_path / f"16/{name}.png", pixels.astype(np.uint16) * 16)
    outputs = []
    for depth in ("8", "16"):
        predict(micro_checkpoint, tmp_path / depth, tmp_path / f"out{depth}")
        calibrate(micro_checkpoint, tmp_path / depth, tmp_path / f"{depth}.pth")
        thresholds = Checkpoint.load(tmp_path / f"{depth}.pth").unknown_thresholds
        outputs.append([(tmp_path / f"out{depth}/overlays/dark.jpg").read_bytes(), thresholds])
    assert outputs[0] == outputs[1]


def test_uncalibrated_response_spans_the_colormap(micro_checkpoint, tmp_path):
    changes = {"novelty": {}, "unknown_thresholds": {}, "typical_scores": {}}
    checkpoint = write_checkpoint(micro_checkpoint, tmp_path / "model.pth", **changes)
    data = write_dataset(tmp_path / "my/set", make_scene(0, SIZE)[0])
    compare(checkpoint, data, tmp_path)
    predict(checkpoint, data / "images", tmp_path / "out", anomaly=True)
    scores = np.load(tmp_path / "out/anomaly/a.npy")
    expected = 255 * matplotlib.colormaps["inferno"]((scores - scores.min()) / np.ptp(scores))[..., :3]
    for response in (
        get_panel(load_image(tmp_path / "my_set.png"), 3),
        load_image(tmp_path / "out/responses/a.jpg"),
    ):
        assert np.abs(response - expected).mean() < 4


def test_unknown_regions_are_outlined_and_not_filled(micro_checkpoint, tmp_path):
    path = save_image(tmp_path / "a.png", make_scene(0, (240, 400))[0])
    threshold = float(np.median(Segmenter.load(micro_checkpoint)(path).anomaly))
    changes = {"unknown_thresholds": {"novelty": threshold}, "typical_scores": {}}
    checkpoint = write_checkpoint(micro_checkpoint, tmp_path / "model.pth", **changes)
    for name in ("plain", "marked"):
        predict(checkpoint, path, tmp_path / name, anomaly=name == "marked")
    result = Segmenter.load(checkpoint)(path)
    regions = np.pad(result.region_mask, 1)  # the image's border is outlined too
    depth = cv2.distanceTransform(regions.view(np.uint8), cv2.DIST_C, 3)[1:201, 1:-1]
    overlays = [[load_image(tmp_path / name / "overlays/a.jpg") for name in ("plain", "marked")]]
    overlays.append([result.overlay(), result.overlay(unknown=True)])
    for pair in overlays:
        plain, marked = (np.asarray(overlay, int)[:200] for overlay in pair)
        assert np.abs(marked - plain)[depth > 8].mean() < 3
        assert np.abs(marked - (0, 255, 255))[depth == 1].mean() < 25


def test_second_predict_with_the_same_output_is_rejected(micro_checkpoint, tmp_path, monkeypatch):
    first, second = (save_image(tmp_path / name, make_scene()[0]) for name in ("a.png", "b.png"))

    def start_second_command(*arguments):
        monkeypatch.undo()
        with pytest.raises(GeCoError, match="Another `geco predict` is writing"):
            predict(micro_checkpoint, second, tmp_path / "out", overwrite=True)
        return Segmenter.labels(*arguments)

    monkeypatch.setattr(Segmenter, "labels", start_second_command)
    predict(micro_checkpoint, first, tmp_path / "out")
    assert [path.name for path in (tmp_path / "out/labels").iterdir()] == ["a.png"]
