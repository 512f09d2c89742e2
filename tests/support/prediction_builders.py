"""Checkpoints whose predictions vary across an image, and input files for them."""

import cv2
import numpy as np
import torch
from PIL import Image

from geco import Segmenter
from geco.checkpoint import Checkpoint
from geco.data import open_dataset


def make_scene(index=0, size=(96, 160)):
    """Return a synthetic street image and its label."""
    scenes = open_dataset("scenes_clear")
    pair = scenes.read(scenes.records[index])
    return tuple(cv2.resize(array, size[::-1], interpolation=cv2.INTER_NEAREST) for array in pair)


def make_varied_checkpoint(trained, path):
    """Randomize the head of `trained`, which predicts one class: any two programs would agree on that."""
    for seed in range(50):  # whether a seed gives varied labels depends on the machine's rounding
        checkpoint = Checkpoint.load(trained)
        generator = torch.Generator().manual_seed(seed)
        for key, weight in checkpoint.model.items():
            if key.endswith(("class_embed.weight", "query_feat.weight")):
                weight.normal_(generator=generator)
            elif "mask_embed" in key:
                weight.normal_(std=0.3, generator=generator)
            elif "predictor" in key and ("out_proj" in key or "linear2" in key):
                weight.mul_(0.1)  # otherwise the queries collapse
        checkpoint.save(path)
        result = Segmenter.load(path)(make_scene()[0])
        if (np.bincount(result.labels.ravel()) > 0.02 * result.labels.size).sum() >= 3:
            break
    else:
        raise AssertionError("No seed predicts three classes.")
    checkpoint.unknown_thresholds["novelty"] = float(np.quantile(result.anomaly, 0.7))
    checkpoint.save(path)
    return path


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def load_image(path):
    with Image.open(path) as image:
        return np.asarray(image)


def save_video(path, frames, rate, codec="mp4v"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*codec), rate, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame[..., ::-1].copy())
    writer.release()
    return path


def load_video(path):
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1].copy())
    return frames, capture.get(cv2.CAP_PROP_FPS)


def read_directory_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*.*")
        if path.is_file()
    }
