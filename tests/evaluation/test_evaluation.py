import csv
import io
import json
import multiprocessing
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from rich.console import Console
from sklearn.metrics import confusion_matrix, jaccard_score, precision_recall_fscore_support

from evaluation_builders import CITYSCAPES, evaluate_samples, evaluate_shard, make_dataset, make_sample
from geco import Segmenter, evaluate
from geco.data import SemanticClass
from geco.errors import GeCoError
from geco.evaluation.build import build_evaluator
from geco.evaluation.iou import IoUEvaluator
from geco.evaluation.results import add_mean, print_results, write_results
from geco.utils.io import OutputManifest
from geco.utils.label_values import IGNORE, OUTLIER
from geco.visualization.grid import resize_panel
from run_builders import run_cli, run_short_training, write_blocks_dataset


def read_archive(path):
    with zipfile.ZipFile(path) as archive:
        return {name: np.array(Image.open(archive.open(name))).tolist() for name in archive.namelist()}


@pytest.mark.parametrize("size", [3, 254])
def test_iou_is_scikit_learns_on_pooled_pixels_whatever_the_models_class_order(size):
    rng = np.random.default_rng(0)
    names = [f"class {index}" for index in range(size)]
    labels = rng.choice([*range(size), OUTLIER, IGNORE], (3, 50, 40))
    predicted = np.where(rng.random(labels.shape) < 0.6, labels % size, rng.integers(size, size=labels.shape))
    metrics = evaluate_samples(
        make_dataset(names), names[::-1], map(make_sample, labels, size - 1 - predicted, strict=True)
    )
    valid = labels < size
    expected = 100 * jaccard_score(labels[valid], predicted[valid], average=None)
    assert list(metrics["IoU"].values()) == pytest.approx(expected, abs=0.0051)
    assert metrics["mIoU"] == pytest.approx(expected.mean(), abs=0.0051)


def test_a_class_only_predicted_counts_as_zero_and_one_never_seen_is_left_out():
    metrics = evaluate_samples(
        make_dataset("abc"), "abc", [make_sample([0, 0, IGNORE, OUTLIER], [0, 1, 2, 2])]
    )
    assert (metrics["mIoU"], metrics["IoU"]) == (25.0, {"a": 50.0, "b": 0.0, "c": None})


def test_includes_renames_and_other_model_classes_are_wrong(caplog):
    data = make_dataset(["Vehicle", "Road", "moon"], {"Vehicle": ("car", "Truck")})
    model = ["sky", "truck", "road", "car", "vehicle"]
    metrics = evaluate_samples(data, model, [make_sample([0, 0, 0, 0, 1, 1, 2], [1, 3, 4, 0, 2, 0, 0])])
    assert metrics["IoU"] == {"Vehicle": 75.0, "Road": 50.0, "moon": 0.0}
    assert "cannot predict" in caplog.text and "moon" in caplog.text


def test_scores_pick_the_best_model_class_before_renaming():
    sample, _ = make_sample([1], [0])
    scores = torch.tensor([0.3, 0.3, 0.4]).view(3, 1, 1)
    data = make_dataset(["car", "road"], {"car": ("car", "bus")})
    assert evaluate_samples(data, ["car", "bus", "road"], [(sample, {"sem_seg": scores})])["mIoU"] == 100


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_dataset(["cat", "dog"]), "none of the classes of streets.*cat, dog.*car.*includes"),
        (make_dataset("ab", {"a": ("car",), "b": ("car",)}), "a and b each include"),
        (make_dataset(["car"], has_labels=False), "no labels"),
        (make_dataset(["car"], name="mean"), r"\./mean"),
    ],
)
def test_a_dataset_that_cannot_be_scored_is_rejected_before_any_image(data, message):
    with pytest.raises(GeCoError, match=message):
        build_evaluator(data, ["car"])


def test_a_prediction_of_another_size_is_not_broadcast():
    with pytest.raises(GeCoError, match=r"directory/a.jpg has size \(1, 1\)"):
        evaluate_samples(make_dataset("a"), "a", [make_sample([0, 0], [0])])


def test_a_dataset_of_void_has_no_metrics(caplog):
    assert evaluate_samples(make_dataset("a"), "a", [make_sample([IGNORE], [0])]) == {}
    assert "no pixel of any class" in caplog.text


def test_a_dataset_without_classes_gets_only_anomaly_metrics():
    metrics = evaluate_samples(
        make_dataset([], has_anomalies=True), "ab", [make_sample([0, OUTLIER], [1, 1], [0.1, 0.9])]
    )
    assert metrics == {"AP": 100, "FPR95": 0, "AUROC": 100}


def test_a_dataset_without_an_anomalous_pixel_keeps_its_miou(caplog):
    metrics = evaluate_samples(make_dataset("a", has_anomalies=True), "a", [make_sample([0], [0], [0.5])])
    assert metrics["mIoU"] == 100 and "AP" not in metrics
    assert "streets has no anomalous pixel" in caplog.text


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_score_names_its_image(value):
    with pytest.raises(GeCoError, match=r"directory/a.jpg is NaN or infinite at 1 pixels"):
        evaluate_samples(
            make_dataset([], has_anomalies=True), "a", [make_sample([0, OUTLIER], [0, 0], [0.5, value])]
        )


def test_the_cityscapes_archive_holds_label_ids_by_name(tmp_path):
    data = make_dataset(CITYSCAPES, server="cityscapes", has_labels=False)
    for name in ("stale", "ulm_000000_000019_leftImg8bit"):
        evaluate_samples(
            data, ["car", "moon", "road", "bicycle"], [make_sample(None, [0, 1, 2, 3], name=name)], tmp_path
        )
    assert read_archive(tmp_path / "cityscapes_submission.zip") == {f"{name}.png": [[26, 0, 7, 33]]}


def test_acdc_conditions_go_into_one_archive_of_train_ids(tmp_path):
    data = make_dataset(CITYSCAPES, server="acdc", has_labels=False)
    for name, predicted in [("fog", [1]), ("rain", [1]), ("fog", [0])]:
        assert (
            evaluate_samples(data, ["car", "sky"], [make_sample(None, predicted, name=name)], tmp_path) == {}
        )
    files = read_archive(tmp_path / "acdc_submission.zip")
    assert files == {"labelTrainIds/fog.png": [[13]], "labelTrainIds/rain.png": [[10]]}


def test_every_rank_gets_the_metrics_of_the_entire_dataset(tmp_path):
    # A server that has imported torch once and started no threads, which a plain fork would inherit.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["geco.evaluation.build"])
    ranks = [context.Process(target=evaluate_shard, args=(rank, tmp_path), daemon=True) for rank in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    expected = {"mIoU": 50, "IoU": {"a": 50, "b": 50}, "AP": 75, "FPR95": 66.67, "AUROC": 66.67}
    first, *others = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3))
    assert others == [first] * 2 and first | expected == first
    assert len(read_archive(tmp_path / "acdc_submission.zip")) == 2


RESULTS = {
    "día": {"mIoU": 40.0, "IoU": {"[red]sky": 80.0, "fence": None}},
    "night": {"mIoU": 21.0, "IoU": {"[/x]": 21.0}, "AP": 1.0, "FPR95": 2.0, "AUROC": 3.0},
    "road_anomaly": {"AP": 61.0, "FPR95": 20.5, "AUROC": 93.1},
}


def test_the_mean_is_over_the_sets_with_an_miou(tmp_path):
    write_results(add_mean(RESULTS), OutputManifest(tmp_path / "new", "eval"), {})
    assert json.loads((tmp_path / "new" / "results.json").read_bytes()) == RESULTS | {"mean": {"mIoU": 30.5}}
    assert "mean" not in add_mean({name: RESULTS[name] for name in ("día", "road_anomaly")})


def test_tables_show_names_as_text_and_every_metric_within_80_columns():
    long = {f"/a/rather/long/path/to/data/set{i}": {"mIoU": 1, "IoU": {"car": 70.25 + i}} for i in range(9)}
    text = io.StringIO()
    print_results(add_mean(RESULTS | long), Console(file=text, width=80))
    for expected in ("[red]sky", "[/x]", "93.10", "mean", *(f"{70.25 + i}" for i in range(9))):
        assert expected in text.getvalue()
    assert max(map(len, text.getvalue().splitlines())) <= 80


def test_dice_precision_recall_and_confusion_are_scikit_learns():
    truth, predicted = torch.randint(3, (2, 20, 30), generator=torch.Generator().manual_seed(0))
    evaluator = IoUEvaluator("set", [SemanticClass(name, (0, 0, 0)) for name in "abc"], list("abc"))
    evaluator.process([{"sem_seg": truth, "file_name": ""}], [{"labels": predicted}])
    metrics, pixels = evaluator.evaluate(), (truth.ravel(), predicted.ravel())
    for name, expected in zip(
        ("precision", "recall", "Dice"), precision_recall_fscore_support(*pixels, average=None), strict=False
    ):
        assert list(metrics[name].values()) == pytest.approx(100 * expected, abs=0.006)
    assert [list(row.values()) for row in metrics["confusion"].values()] == confusion_matrix(*pixels).tolist()


def test_the_table_of_images_starts_with_the_worst_and_compare_draws_it(tmp_path):
    data = write_blocks_dataset(tmp_path / "data")
    run_short_training(data, tmp_path / "run", SOLVER__MAX_ITER=1)
    segmenter, model = Segmenter.load(tmp_path / "run/model_final.pth"), tmp_path / "run/model_final.pth"
    evaluate(model, data, tmp_path / "scores")
    rows = list(csv.DictReader((tmp_path / "scores/per_image.csv").read_text().splitlines()))
    for row in rows:
        truth = np.array(Image.open(row["image"].replace("/images/", "/labels/")))
        expected = jaccard_score(truth.ravel(), segmenter.labels(row["image"]).ravel(), average="macro")
        assert float(row["mIoU"]) == pytest.approx(100 * expected, abs=0.02)
    assert len(rows) == 5 and rows == sorted(rows, key=lambda row: float(row["mIoU"]))

    assert (
        run_cli("compare", model, "--data", data, "--images", 1, "--worst", "--output", tmp_path / "out") == 0
    )
    (drawn,) = (np.array(Image.open(path)) for path in (tmp_path / "out").glob("*.png"))
    np.testing.assert_array_equal(
        drawn[30 : 30 + 307, 6 : 6 + 384], resize_panel(np.array(Image.open(rows[0]["image"])))
    )
