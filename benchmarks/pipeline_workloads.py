"""The workloads of `pipeline_rows`: data loading, metrics, long runs and `predict`."""

import itertools
import shutil
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import auc, average_precision_score, roc_curve

from benchmarks.frame_workloads import segment_images
from benchmarks.inputs import FRAME_SIZE, Job, generate_scene, write_gta5, write_video
from benchmarks.model_workloads import make_random_checkpoint
from benchmarks.workers import Workload, read_memory_status
from geco import predict, train
from geco.config import load_config
from geco.data import open_dataset, read_image
from geco.data.loading.loader import TrainLoader
from geco.data.synthetic.datasets import SceneDataset
from geco.data.synthetic.weather import render_clear
from geco.engine.step.trainer import Trainer
from geco.evaluation.histogram import ScoreHistogram
from geco.evaluation.loop import evaluate_datasets
from geco.inference.segmenter import Segmenter
from geco.utils.label_values import OUTLIER
from geco.utils.sizes import Size

_MICRO = str(Path(__file__).parents[1] / "tests/configs/micro.yaml")


def build_loading(directory: Path) -> Workload:
    """Load one image and label through the paper's training loader."""
    write_gta5(directory)
    cfg = load_config("gta5/geco_dinov2_l", [("SOLVER.IMS_PER_BATCH", 1)])
    return Workload(partial(next, TrainLoader(cfg, [open_dataset("gta5")]).iterate_batches()))


def build_decoding(directory: Path) -> Workload:
    """Decode one image and label as the loader does, which is faster than Pillow alone."""
    write_gta5(directory)
    records = itertools.cycle(open_dataset("gta5").records)

    def decode_pair() -> None:
        record = next(records)
        assert record.label is not None
        read_image(record.image)
        with Image.open(record.label) as label:
            np.asarray(label)

    return Workload(decode_pair)


def build_histogram_metrics(pixel_count: int) -> Workload:
    scores, is_outlier = map(torch.from_numpy, _generate_anomaly_scores(pixel_count))
    labels, metrics = is_outlier.to(torch.uint8) * OUTLIER, {}

    def compute_metrics() -> None:
        histogram, per_image = ScoreHistogram(), FRAME_SIZE[0] * FRAME_SIZE[1]
        for image in zip(scores.split(per_image), labels.split(per_image), strict=True):
            histogram.add(*image)
        metrics.update(histogram.compute_metrics())

    return Workload(compute_metrics, get_metadata=lambda: metrics)


def build_sklearn_metrics(pixel_count: int) -> Workload:
    scores, is_outlier = _generate_anomaly_scores(pixel_count)
    metrics = {}

    def compute_metrics() -> None:
        false_positive_rates, recall, _ = roc_curve(is_outlier, scores, drop_intermediate=False)
        metrics["AP"] = float(average_precision_score(is_outlier, scores))
        metrics["FPR95"] = float(false_positive_rates[np.searchsorted(recall, 0.95)])
        metrics["AUROC"] = float(auc(false_positive_rates, recall))

    return Workload(compute_metrics, get_metadata=lambda: metrics)


def build_long_training(directory: Path, steps: int) -> Workload:
    """Train a micro model for `steps` steps, recording the resident memory after each."""
    periods = {"SOLVER.CHECKPOINT_PERIOD": steps // 10, "MODEL.GECO.MEASURE_PERIOD": 50}
    resident, run_step = [], Trainer.run_step

    def run_recorded_step(trainer: Trainer) -> None:
        run_step(trainer)
        resident.append(read_memory_status("VmRSS"))

    def run_training() -> None:
        with mock.patch.object(Trainer, "run_step", run_recorded_step):
            train(_MICRO, output=directory / "run", overrides={"SOLVER.MAX_ITER": steps, **periods})

    return Workload(run_training, get_metadata=lambda: {"resident": resident})


def build_evaluation(directory: Path, count: int) -> Workload:
    """Compute mIoU and the anomaly metrics on `count` generated images."""
    dataset = SceneDataset("scenes_unknown", count, render_clear, has_anomalies=True)
    job = Job("tiny", "cpu", 224, classes=len(dataset.classes), image=(224, 448))
    checkpoint = make_random_checkpoint(job)
    checkpoint.class_names = [entry.name for entry in dataset.classes]
    segmenter = Segmenter.from_checkpoint(checkpoint, job.load_config())
    return Workload(partial(evaluate_datasets, segmenter, [dataset]))


def build_model_inference(directory: Path, count: int) -> Workload:
    """Load the model and segment `count` decoded images, without writing results."""
    images = [generate_scene(FRAME_SIZE, seed)[0] for seed in range(count)]
    segment = partial(segment_images, _save_tiny_checkpoint(directory), "cpu")
    return Workload(partial(segment, images), partial(segment, images[:1]))


def build_directory_prediction(directory: Path, count: int, size: Size = FRAME_SIZE) -> Workload:
    images = directory / "images"
    images.mkdir()
    for seed in range(count):
        Image.fromarray(generate_scene(size, seed)[0]).save(images / f"{seed}.jpg", quality=90)
    run = partial(_run_predict, _save_tiny_checkpoint(directory))
    return Workload(partial(run, images), partial(run, images / "0.jpg"))


def build_video_prediction(directory: Path, frame_count: int) -> Workload:
    write_video(directory / "video.mp4", generate_scene((360, 640))[0], frame_count)
    return Workload(partial(_run_predict, _save_tiny_checkpoint(directory), directory / "video.mp4"))


def _run_predict(checkpoint: Path, source: Path) -> None:
    output = checkpoint.with_name("results")
    predict(checkpoint, [source], output, overrides=[("MODEL.DEVICE", "cpu")])
    shutil.rmtree(output)


def _save_tiny_checkpoint(directory: Path) -> Path:
    test_scale = load_config("tiny").INPUT
    size = test_scale.MIN_SIZE_TEST, test_scale.MAX_SIZE_TEST
    job = Job("tiny", "cpu", test_scale.CROP.SIZE[0], image=size)
    make_random_checkpoint(job).save(directory / "model.pth")
    return directory / "model.pth"


def _generate_anomaly_scores(pixel_count: int) -> tuple[Any, Any]:
    """Generate scores that saturate at their lower bound, as RbA's do, and a mask of 2% outliers."""
    rng = np.random.default_rng(0)
    is_outlier = rng.random(pixel_count, np.float32) < 0.02
    logits = 2 * rng.standard_normal(pixel_count, np.float32) + np.float32(4) * ~is_outlier
    return -np.tanh(1 / (1 + np.exp(-logits))), is_outlier
