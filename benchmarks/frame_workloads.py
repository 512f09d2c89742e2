"""The workloads of `frame_rows`: a finished model, run through the public API."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.inputs import FRAME_SIZE, generate_scene, write_video
from benchmarks.workers import Workload
from geco import Segmenter, export, load_config, predict, train

_VIDEO_FRAMES, _IMAGE_COUNT = 30, 20


def prepare_inputs(directory: Path, light: Path | None, image: Path | None) -> Workload:
    """Write the rows' inputs to `directory`. Without `light`, a random model is trained for one step."""
    for name in ("dataset/images", "dataset/labels"):
        (directory / name).mkdir(parents=True)
    for seed in range(_IMAGE_COUNT):
        for name, pixels in zip(("images", "labels"), generate_scene((120, 160), seed), strict=True):
            Image.fromarray(pixels).save(directory / f"dataset/{name}/{seed}.png")
    (directory / "dataset/dataset.yaml").write_text("classes: cityscapes")
    settings = {"MODEL.VIT.PRETRAINED": False, "SOLVER.MAX_ITER": 1, "TEST.CALIBRATION_IMAGES": 1}
    for name in ("tiny", "light"):
        settings["INPUT.MIN_SIZE_TEST"] = load_config(name).INPUT.MIN_SIZE_TEST  # keeps its scale
        train(name, train=directory / "dataset", output=directory / name, overrides=settings)
        shutil.copy(directory / name / "model_final.pth", directory / f"{name}.pth")
    if light:
        shutil.copy(light, directory / "light.pth")
    frame = Image.open(image) if image else Image.fromarray(generate_scene(FRAME_SIZE)[0])
    frame = frame.convert("RGB").resize(FRAME_SIZE[::-1])
    frame.save(directory / "frame.png")
    write_video(directory / "video.mp4", np.asarray(frame), _VIDEO_FRAMES)
    return Workload(lambda: None)


def build_frame_inference(
    directory: Path, name: str, device: str, scale: float | None, mode: str
) -> Workload:
    """Time one frame. `mode` is `labels` or `scores` for PyTorch, and `exported` or `int8` for ONNX."""
    path, frame_path = directory / f"{name}.pth", directory / "frame.png"
    image = np.asarray(Image.open(frame_path))
    if mode in ("exported", "int8"):
        exported = directory / f"{name}-{scale}-{mode}.onnx"
        export(path, exported, size=FRAME_SIZE, scale=scale, int8=mode == "int8", images=frame_path)
        segmenter = Segmenter.load(exported)
    else:
        segmenter = Segmenter.load(path, device, scale=scale)
    return Workload(partial(segmenter if mode == "scores" else segmenter.labels, image))


def build_video_prediction(directory: Path, device: str) -> Workload:
    paths = directory / "light.pth", directory / "video.mp4", directory / "results"
    return Workload(partial(predict, *paths, device=device))


def build_video_inference(directory: Path, device: str) -> Workload:
    frames = [np.asarray(Image.open(directory / "frame.png"))] * _VIDEO_FRAMES
    return Workload(partial(segment_images, directory / "light.pth", device, frames))


def segment_images(checkpoint: Path, device: str, images: list[np.ndarray]) -> None:
    segmenter = Segmenter.load(checkpoint, device)
    for image in images:
        segmenter.labels(image)


def build_command(directory: Path, command_line: str) -> Workload:
    arguments = [sys.executable, "-m", "geco", *command_line.split(), "--overwrite"]
    return Workload(partial(subprocess.run, arguments, cwd=directory, check=True, capture_output=True))
