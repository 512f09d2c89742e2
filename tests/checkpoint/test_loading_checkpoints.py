"""Opening a checkpoint, through `Segmenter` and through Detectron2's classes."""

import os

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from safetensors.torch import save_file

from geco import Segmenter, add_geco_config, load_config
from geco.checkpoint import FORMAT_VERSION, Checkpoint
from geco.errors import GeCoError
from model_builders import MICRO, make_micro_config
from prediction_builders import make_scene, make_varied_checkpoint


@pytest.fixture(scope="module")
def checkpoint(micro_checkpoint, tmp_path_factory):
    return make_varied_checkpoint(micro_checkpoint, tmp_path_factory.mktemp("varied") / "model.pth")


def build_and_load(cfg, path):
    model = build_model(cfg).eval()
    DetectionCheckpointer(model).load(str(path))
    return model


def compute_agreement(scores, checkpoint, image):
    """Return the fraction of equal labels. `Segmenter` merges the adapters, which rounds differently."""
    return np.mean(scores.argmax(0).numpy() == Segmenter.load(checkpoint).labels(image))


@pytest.mark.parametrize("with_get_cfg", [False, True])
def test_default_predictor(checkpoint, tmp_path, with_get_cfg):
    cfg = load_config(MICRO)
    if with_get_cfg:
        (tmp_path / "config.yaml").write_text(cfg.dump())
        cfg = get_cfg()
        add_geco_config(cfg)
        cfg.merge_from_file(str(tmp_path / "config.yaml"), allow_unsafe=False)
    cfg.MODEL.WEIGHTS = str(checkpoint)
    image = make_scene(0, (cfg.INPUT.MIN_SIZE_TEST,) * 2)[0]  # which the predictor does not resize
    predictor = DefaultPredictor(cfg)
    assert predictor.model.class_names == Checkpoint.load(checkpoint).class_names
    assert compute_agreement(predictor(image[..., ::-1])["sem_seg"], checkpoint, image) > 0.99


def test_build_model(checkpoint):
    image = make_scene()[0]
    model = build_and_load(make_micro_config(MODEL__WEIGHTS=checkpoint), checkpoint)
    [output] = model([{"image": torch.tensor(image).permute(2, 0, 1)}])
    assert compute_agreement(output["sem_seg"], checkpoint, image) > 0.99


def test_a_missing_weight_is_an_error(checkpoint, tmp_path):
    content = torch.load(checkpoint)
    del content["model"]["sem_seg_head.predictor.class_embed.bias"]
    torch.save(content, path := tmp_path / "incomplete.pth")
    cfg = make_micro_config(MODEL__WEIGHTS=path)
    for load in (
        lambda: build_and_load(cfg, path),
        lambda: DefaultPredictor(cfg),
        lambda: Segmenter.load(path),
    ):
        with pytest.raises(GeCoError, match=r"are missing.*class_embed\.bias"):
            load()


def test_another_architecture_is_an_error(checkpoint):
    other = {"MODEL__MASK_FORMER__NUM_OBJECT_QUERIES": 7}
    with pytest.raises(GeCoError, match="NUM_OBJECT_QUERIES is 7 in the config"):
        DefaultPredictor(make_micro_config(MODEL__WEIGHTS=checkpoint, **other))
    with pytest.raises(GeCoError, match="does not fit the model"):
        build_and_load(make_micro_config(**other), checkpoint)


def test_contradicting_classes_are_an_error(checkpoint):
    names = Checkpoint.load(checkpoint).class_names
    for setting in (
        {"MODEL__SEM_SEG_HEAD__NUM_CLASSES": 3},
        {"MODEL__SEM_SEG_HEAD__CLASS_NAMES": names[::-1]},
    ):
        with pytest.raises(GeCoError, match=f"has {len(names)} classes"):
            DefaultPredictor(make_micro_config(MODEL__WEIGHTS=checkpoint, **setting))


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.999])
def test_truncated_checkpoint(checkpoint, tmp_path, fraction):
    content = checkpoint.read_bytes()
    (tmp_path / "cut.pth").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(GeCoError, match=r"cut\.pth is truncated"):
        Segmenter.load(tmp_path / "cut.pth")


@pytest.mark.parametrize("write", [torch.save, save_file])
def test_backbone_file_as_checkpoint(tmp_path, write):
    write({"cls_token": torch.zeros(1, 1, 8)}, tmp_path / "backbone")
    with pytest.raises(GeCoError, match=r"not a GeCo checkpoint.*MODEL\.VIT\.WEIGHTS"):
        Segmenter.load(tmp_path / "backbone")


def test_newer_format(tmp_path):
    torch.save({"geco_format_version": FORMAT_VERSION + 1, "novelty": 1}, tmp_path / "new.pth")
    with pytest.raises(GeCoError, match="newer release"):
        Segmenter.load(tmp_path / "new.pth")


def test_pickled_object_is_rejected_without_running(checkpoint, tmp_path):
    class DirectoryMaker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({**torch.load(checkpoint), "data": DirectoryMaker()}, path := tmp_path / "object.pth")
    for load in (
        lambda: Segmenter.load(path),
        lambda: DefaultPredictor(make_micro_config(MODEL__WEIGHTS=path)),
    ):
        with pytest.raises(GeCoError, match="holds Python objects"):
            load()
    assert not (tmp_path / "ran").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "ran").exists()
