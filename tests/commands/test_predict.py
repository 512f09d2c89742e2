"""`geco predict`, `Segmenter` and `demo.py`."""

import json
import os
import runpy
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import yaml
from detectron2.utils.visualizer import Visualizer
from PIL import Image
from sklearn.metrics import jaccard_score

from geco import Segmenter, cli, predict
from geco.checkpoint import Checkpoint
from geco.commands.inputs import find_sources
from geco.errors import GeCoError
from geco.utils.prefetch import prefetch
from model_builders import MICRO
from prediction_builders import (
    load_image,
    load_video,
    make_scene,
    make_varied_checkpoint,
    read_directory_files,
    save_image,
    save_video,
)

DEMO = Path(__file__).parents[2] / "projects" / "GeCo" / "demo.py"


@pytest.fixture(scope="module")
def checkpoint(micro_checkpoint, tmp_path_factory):
    return make_varied_checkpoint(micro_checkpoint, tmp_path_factory.mktemp("varied") / "model.pth")


@pytest.fixture(scope="module")
def segmenter(checkpoint):
    return Segmenter.load(checkpoint)


@pytest.fixture
def run_main(monkeypatch):
    """Return a function that runs the CLI in this process, without changing its allocator."""
    monkeypatch.setattr("geco.command.keep_freed_memory", lambda: None)
    return lambda *arguments: cli.main([str(argument) for argument in arguments])


def run_demo(checkpoint, *arguments):
    script = runpy.run_path(str(DEMO))
    arguments = ["--config-file", MICRO, *arguments, "--opts", "MODEL.WEIGHTS", checkpoint]
    script["main"](script["get_parser"]().parse_args(map(str, arguments)))


def test_miou_of_the_written_labels_is_evals(run_main, checkpoint, segmenter, tmp_path):
    data = tmp_path / "data"
    for index, size in enumerate([(96, 160), (75, 201), (300, 500)]):
        image, label = make_scene(index, size)
        save_image(data / "images" / f"{index}.jpg", image)
        save_image(data / "labels" / f"{index}.png", label)
    (data / "dataset.yaml").write_text(yaml.safe_dump({"classes": segmenter.classes}))
    run_main("predict", checkpoint, data / "images", "--output", tmp_path / "out")
    run_main("eval", checkpoint, data, "--output", tmp_path / "eval")

    ground_truth, predicted = (
        np.concatenate([load_image(root / "labels" / f"{index}.png").ravel() for index in range(3)])
        for root in (data, tmp_path / "out")
    )
    expected = 100 * jaccard_score(
        ground_truth[ground_truth != 255], predicted[ground_truth != 255], average="macro"
    )
    assert expected > 0
    results = json.loads((tmp_path / "eval" / "results.json").read_text())
    assert results[str(data)]["mIoU"] == pytest.approx(expected, abs=0.006)


def test_segmenter_predict_and_demo_agree(checkpoint, segmenter, tmp_path, monkeypatch):
    drawn, draw = [], Visualizer.draw_sem_seg

    def record_call(self, labels):
        drawn.append((labels, self.metadata.stuff_colors))
        return draw(self, labels)

    monkeypatch.setattr(Visualizer, "draw_sem_seg", record_call)
    image = make_scene()[0]
    path = save_image(tmp_path / "street.png", image)
    predict(checkpoint, [path], tmp_path / "out", anomaly=True)
    run_demo(checkpoint, "--input", tmp_path / "*.png", "--output", tmp_path / "demo")

    result = segmenter(image)
    with Image.open(tmp_path / "out/labels/street.png") as written:
        assert written.mode == "P"
        assert np.array_equal(written.convert("RGB"), np.array(segmenter.colors)[result.labels])
        for labels in (
            written,
            drawn[0][0],
            segmenter(path).labels,
            segmenter(Image.fromarray(image)).labels,
        ):
            assert np.array_equal(labels, result.labels)
    assert drawn[0][1] == segmenter.colors
    assert load_image(tmp_path / "demo/street.png").shape == image.shape
    scores = np.load(tmp_path / "out/anomaly/street.npy")
    assert scores.dtype == np.float32 and np.array_equal(scores, result.anomaly)


def test_results_have_the_size_of_any_input(checkpoint, tmp_path):
    sizes = [(1, 1), (1, 2), (4, 1), (3, 3), (1, 300), (300, 1), (15, 17), (65, 63), (401, 703)]
    for index, size in enumerate(sizes):
        save_image(tmp_path / "in" / f"{index}.png", make_scene(0, size)[0])
    predict(checkpoint, [tmp_path / "in"], tmp_path, anomaly=True)
    for index, size in enumerate(sizes):
        assert load_image(tmp_path / f"labels/{index}.png").shape == size
        assert np.load(tmp_path / f"anomaly/{index}.npy").shape == size
        assert load_image(tmp_path / f"overlays/{index}.jpg").shape == (*size, 3)
        assert load_image(tmp_path / f"responses/{index}.jpg").shape == (*size, 3)
    run_demo(checkpoint, "--input", tmp_path / "in/0.png", "--output", tmp_path / "dot.png")
    assert load_image(tmp_path / "dot.png").shape == (1, 1, 3)


@pytest.mark.parametrize(
    ("files", "inputs", "names"),
    [
        ("in/a.b.jpg in/sub/a.PNG in/notes.txt in/.a.jpg", "in in/a.b.jpg", "a.b sub/a"),
        ("in/a.jpg in/a.png in/b.png", "in", "a_jpg a_png b"),
        ("left/a.jpg right/a.jpg", "left/a.jpg right", "left/a right/a"),
        ("in/a.jpg in/a.png in/a_png.png", "in", "a_jpg a_png_1 a_png_2"),
        ("in/A.jpg in/a.png", "in", "A_jpg a_png"),
        ("in/a/000000.jpg in/a.mp4", "in", "a/000000 a_mp4"),
    ],
)
def test_every_input_gets_a_unique_name(tmp_path, files, inputs, names):
    for file in files.split():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    assert [
        source.name for source in find_sources([tmp_path / name for name in inputs.split()])
    ] == names.split()


@pytest.mark.parametrize("output", [".", "out"])
def test_results_inside_the_input_directory_are_not_inputs(checkpoint, tmp_path, output):
    original = save_image(tmp_path / "a.jpg", make_scene()[0]).read_bytes()
    predict(checkpoint, [tmp_path], tmp_path / output, anomaly=True)
    first = read_directory_files(tmp_path)
    predict(checkpoint, [tmp_path], tmp_path / output, anomaly=True)
    assert read_directory_files(tmp_path) == first and first["a.jpg"] == original
    with pytest.raises(GeCoError, match="is in a result directory"):
        predict(checkpoint, [tmp_path / output / "overlays"], tmp_path / output)


def test_neither_ground_truth_nor_input_is_replaced(checkpoint, tmp_path):
    image, label = make_scene()
    path = save_image(tmp_path / "images/a.png", image)
    save_image(tmp_path / "labels/a.png", label)
    before = read_directory_files(tmp_path)
    with pytest.raises(GeCoError, match=r"labels/a\.png: .* no record"):
        predict(checkpoint, [path], tmp_path)
    for output in (path, path.parent):
        with pytest.raises(GeCoError, match="would replace the input"):
            run_demo(checkpoint, "--input", path, "--output", output)
    assert read_directory_files(tmp_path) == before


def test_unreadable_files_are_reported_and_the_rest_processed(run_main, checkpoint, tmp_path, caplog):
    intact_paths = [save_image(tmp_path / "in" / name, make_scene()[0]) for name in ("a.jpg", "c.jpg")]
    (tmp_path / "in/b.jpg").write_bytes(intact_paths[0].read_bytes()[:900])
    (tmp_path / "in/d.mp4").write_text("no video")
    save_video(tmp_path / "in/e.mp4", [make_scene()[0]], 10)
    with pytest.raises(SystemExit) as stop:
        run_main("predict", checkpoint, tmp_path / "in", "--output", tmp_path / "out")
    assert stop.value.code == 1
    assert "b.jpg is truncated" in caplog.text and "d.mp4 is damaged" in caplog.text
    assert sorted(read_directory_files(tmp_path / "out/overlays")) == ["a.jpg", "c.jpg", "e.mp4"]


def test_missing_and_empty_inputs(checkpoint, tmp_path):
    with pytest.raises(GeCoError, match="no file or directory"):
        predict(checkpoint, [tmp_path / "a.jpg"], tmp_path / "out")
    with pytest.raises(GeCoError, match="no images or videos"):
        predict(checkpoint, [tmp_path], tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rate", [12.5, 30000 / 1001])
def test_video_keeps_its_frames_and_rate(checkpoint, segmenter, tmp_path, rate):
    path = save_video(tmp_path / "10:30 café %d.mp4", [make_scene(index)[0] for index in range(3)], rate)
    predict(checkpoint, [path], tmp_path / "out", anomaly=True)
    run_demo(checkpoint, "--video-input", path, "--output", tmp_path / "out/demo")
    frames = [frame.to_ndarray(format="rgb24") for frame in av.open(path.open("rb")).decode(video=0)]
    for index, frame in enumerate(frames):
        assert np.array_equal(
            load_image(tmp_path / f"out/labels/{path.stem}/{index:06d}.png"), segmenter.labels(frame)
        )
    for directory in ("overlays", "responses", "demo"):
        written, written_rate = load_video(tmp_path / "out" / directory / path.name)
        assert np.shape(written) == (3, 96, 160, 3)
        assert written_rate == pytest.approx(rate, abs=0.002)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_video_whose_name_is_not_utf8(checkpoint, tmp_path):
    name = os.fsdecode("café.mp4".encode("latin-1"))
    path = save_video(tmp_path / "a.mp4", [make_scene()[0]], 10).rename(tmp_path / name)
    predict(checkpoint, [path], tmp_path / "out")
    assert list(read_directory_files(tmp_path / "out/overlays")) == [name]


def test_truncated_video_is_reported(checkpoint, tmp_path, caplog):
    path = save_video(tmp_path / "a.avi", [make_scene()[0]] * 12, 10, "MJPG")
    predict(checkpoint, [path], tmp_path / "out")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(GeCoError, match=r"a\.avi"):
        predict(checkpoint, [path], tmp_path / "out", overwrite=True)
    frame_count = len(load_video(tmp_path / "out/overlays/a.mp4")[0])
    assert f"ends after {frame_count} of its 12 frames" in caplog.text
    assert len(read_directory_files(tmp_path / "out/labels")) == frame_count


def test_prefetch_keeps_order_and_bounds_its_buffer():
    consumed = []
    for result in prefetch(
        lambda item: item, (consumed.append(item) or item for item in range(20)), buffer_size=2
    ):
        assert len(consumed) == min(20, result + 3)


def test_class_names_are_drawn_as_text(checkpoint, tmp_path):
    renamed = Checkpoint.load(checkpoint)
    renamed.class_names = [rf"Straße $\{index}_$" for index in range(len(renamed.class_names))]
    renamed.config["MODEL"]["SEM_SEG_HEAD"]["CLASS_NAMES"] = renamed.class_names
    renamed.save(tmp_path / "renamed.pth")
    path = save_image(tmp_path / "a.png", make_scene()[0])
    run_demo(tmp_path / "renamed.pth", "--input", path, "--output", tmp_path / "renamed.png")
    run_demo(checkpoint, "--input", path, "--output", tmp_path / "plain.png")
    assert not np.array_equal(load_image(tmp_path / "renamed.png"), load_image(tmp_path / "plain.png"))


@pytest.mark.parametrize("image", [np.zeros((4, 4, 3)), np.zeros((3, 8, 8), np.uint8), [[0]]])
def test_segmenter_rejects_other_arrays(segmenter, image):
    with pytest.raises(GeCoError, match="Cannot segment"):
        segmenter(image)
