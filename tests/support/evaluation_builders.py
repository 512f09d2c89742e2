"""Datasets and predictions of a few pixels, and one rank's shard of their evaluation."""

import json
from types import SimpleNamespace

import torch
import torch.distributed as dist

from geco.data import SemanticClass
from geco.evaluation.build import build_evaluator
from geco.utils.io import OutputManifest
from geco.utils.label_values import IGNORE, OUTLIER

CITYSCAPES = (
    *("road", "sidewalk", "building", "wall", "fence", "pole", "traffic light", "traffic sign", "vegetation"),
    *("terrain", "sky", "person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"),
)


def make_dataset(names, includes=(), **fields):
    classes = tuple(SemanticClass(name, (0, 0, 0), dict(includes).get(name, ())) for name in names)
    defaults = {"name": "streets", "has_labels": True, "has_anomalies": False, "server": None}
    return SimpleNamespace(classes=classes, **defaults | fields)


def make_sample(label, predicted, anomaly=None, name="a"):
    def to_tensor(values, dtype):
        return torch.atleast_2d(torch.as_tensor(values, dtype=dtype))

    sample = {"file_name": f"directory/{name}.jpg"}
    if label is not None:
        sample["sem_seg"] = to_tensor(label, torch.uint8)
    output = {"labels": to_tensor(predicted, torch.uint8)}
    if anomaly is not None:
        output["anomaly"] = to_tensor(anomaly, torch.float32)
    return sample, output


def evaluate_samples(dataset, model_classes, images, output_directory=None):
    manifest = output_directory and OutputManifest(output_directory, "eval")
    evaluator = build_evaluator(dataset, model_classes, manifest)
    evaluator.reset()
    for sample, output in images:
        evaluator.process([sample], [output])
    return evaluator.evaluate()


IMAGES = [
    make_sample([OUTLIER, 0, 1], [0, 0, 0], [0.9, 0.8, 0.7], name="first"),
    make_sample([OUTLIER, 1, IGNORE], [1, 1, 1], [0.3, 0.2, 0.1], name="second"),
]


def evaluate_shard(rank, directory):
    dist.init_process_group("gloo", init_method=f"file://{directory}/group", rank=rank, world_size=3)
    shard = IMAGES[rank : rank + 1]  # the last rank gets none
    metrics = evaluate_samples(make_dataset("ab", has_anomalies=True), "ab", shard)
    evaluate_samples(make_dataset(CITYSCAPES, server="acdc"), ["road", "sky"], shard, directory)
    (directory / f"{rank}.json").write_text(json.dumps(metrics))
    dist.destroy_process_group()
