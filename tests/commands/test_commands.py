"""`geco train`, `geco eval` and `train_net.py` with valid and invalid arguments."""

import json
import shlex
import shutil
import socket
import subprocess
import sys
from fractions import Fraction

import pytest
import torch

from geco.checkpoint import FORMAT_VERSION
from geco.cli import main
from model_builders import MICRO
from run_builders import (
    run_cli,
    run_train_net,
    skip_plot_and_calibration,
    snapshot_directory,
    write_blocks_dataset,
)


@pytest.fixture(scope="module")
def files(tmp_path_factory, micro_checkpoint):
    directory = tmp_path_factory.mktemp("commands")
    write_blocks_dataset(directory / "data")
    write_blocks_dataset(directory / "other", classes=("cat", "dog"))
    write_blocks_dataset(directory / "short")
    (directory / "short/dataset.yaml").write_text("classes: [road, sky]")
    (directory / "micro.yaml").write_text(f"_BASE_: {MICRO}\nOUTPUT_DIR: out")
    (directory / "itself.yaml").write_text("SOLVER: &all {MAX_ITER: *all}")
    (directory / "loop").symlink_to("loop")
    (directory / "looping").mkdir()
    (directory / "looping/a.png").symlink_to("a.png")
    content = bytearray(shutil.copy(micro_checkpoint, directory / "model.pth").read_bytes())
    (directory / "cut.pth").write_bytes(content[: len(content) // 2])
    content[len(content) // 2] ^= 1
    (directory / "flipped.pth").write_bytes(content)
    (directory / "empty.pth").touch()
    stored = torch.load(micro_checkpoint)
    torch.save(stored["model"], directory / "bare.pth")
    torch.save(stored | {"data": Fraction(1)}, directory / "objects.pth")
    torch.save(stored | {"geco_format_version": FORMAT_VERSION + 1}, directory / "newer.pth")
    del stored["model"]["sem_seg_head.predictor.class_embed.bias"]
    torch.save(stored, directory / "unfilled.pth")
    return directory


@pytest.fixture(autouse=True)
def _change_directory(files, monkeypatch):
    monkeypatch.chdir(files)
    monkeypatch.setenv("DETECTRON2_DATASETS", str(files / "datasets"))
    yield
    shutil.rmtree(files / "out", ignore_errors=True)


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "geco", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--resume" in result.stdout and "geco.cli" in result.stderr
    assert "torch" not in result.stderr and "numpy" not in result.stderr


TRAIN, EVAL = "train micro.yaml --output out", "eval --output out"
PREDICT, EXPORT = "predict model.pth data/images --output out", "export model.pth --output out/a.onnx"


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("train micro.yaml", 2, "--output"),
        (f"{TRAIN} --num-gpus 0", 2, "positive integer"),
        (f"{TRAIN} --set SEED=1", 2, "expected 2 arguments"),
        ("train tinny --output out", 1, "No config tinny"),
        ("train tiny --output out", 1, "nothing to train on"),
        ("train micro.yaml --output model.pth", 1, "Cannot create directory model.pth"),
        (f"{TRAIN} --train missing", 1, "neither a directory nor a registered dataset"),
        (f"{TRAIN} --train gta5", 1, "DETECTRON2_DATASETS"),
        (f"{TRAIN} --train short", 1, "0.png"),
        (f"{TRAIN} --test other", 1, "cat"),
        (f"{TRAIN} --outliers data", 1, "not a COCO directory"),
        (f"{TRAIN} --outliers coco", 1, "datasets/coco is not a directory"),
        (f"{TRAIN} --weights missing.pth", 1, "no checkpoint file missing.pth"),
        (f"{TRAIN} --device gpu", 1, "not a device"),
        (f"{TRAIN} --device cuda:99", 1, "not available"),
        (f"{TRAIN} --set SOLVER.LR 1", 1, "Unknown config key SOLVER.LR"),
        (f"{TRAIN} --set SOLVER.ACCUMULATION_STEPS 3", 1, "multiple of 3"),
        (f"{TRAIN} --set SOLVER.BASE_LR 1e30", 1, "not finite"),
        (f"{TRAIN} --set MODEL.BACKBONE.NAME resnet", 1, "AdaptedViT"),
        (f"{TRAIN} --set MODEL.BACKBONE.NAME build_resnet_backbone", 1, "reads the config key RESNETS"),
        (f"{TRAIN} --set MODEL.META_ARCHITECTURE Mine", 1, "Registered names: GeCo"),
        (f"{TRAIN} --set MODEL.SEM_SEG_HEAD.NAME SemSegFPNHead", 1, "not a subclass of geco.Head"),
        (f"{TRAIN} --set MODEL.EXTRA_LOSSES Mine", 1, "Regularizer"),
        (f"{TRAIN} --import nowhere", 1, "No module named 'nowhere'"),
        (f"{PREDICT} --set TEST.ANOMALY_SCORE mine", 1, "eam, energy"),
        (f"{TRAIN} --set MODEL.VIT.NAME dino", 1, "no model dino"),
        (f"{TRAIN} --set MODEL.VIT.MODE full", 1, "MODEL.GECO.ENABLED"),
        (f"{TRAIN} --set MODEL.VIT.TAPS [1,2,3,4]", 1, "blocks 0 to 3"),
        (f"{TRAIN} --set MODEL.MASK_FORMER.HIDDEN_DIM 64", 1, "HIDDEN_DIM"),
        (f"{TRAIN} --set MODEL.MASK_FORMER.NHEADS 5", 1, "both head counts"),
        (f"{TRAIN} --set MODEL.SEM_SEG_HEAD.NUM_CLASSES 19", 1, "has 10 classes"),
        (f"{EVAL} data data", 1, "Did you mean data/model_final.pth"),
        (f"{EVAL} micro.yaml data", 1, "micro.yaml is not a GeCo checkpoint"),
        (f"{EVAL} cut.pth data", 1, "cut.pth is truncated"),
        (f"{EVAL} empty.pth data", 1, "empty.pth is truncated"),
        (f"{EVAL} flipped.pth data", 1, "flipped.pth is truncated or damaged"),
        (f"{EVAL} bare.pth data", 1, "bare.pth is a PyTorch file"),
        (f"{EVAL} objects.pth data", 1, "never loaded"),
        (f"{EVAL} newer.pth data", 1, "Upgrade"),
        (f"{EVAL} unfilled.pth data", 1, "class_embed.bias"),
        (f"{EVAL} model.pth other", 1, "cat"),
        ("eval model.pth data --output model.pth", 1, "Cannot write model.pth/results.json"),
        (f"{TRAIN} --weights ''", 1, "--weights is empty"),
        ("train micro.yaml --output ''", 1, "--output is empty"),
        ("train --output out --resume", 1, "no run to resume"),
        (f"{TRAIN} --set OUTPUT_DIR elsewhere", 1, "--output gives 'out', but --set OUTPUT_DIR"),
        (f"{TRAIN} --train data --set DATASETS.TRAIN other", 1, "--train gives"),
        (f"{TRAIN} --device cpu --set MODEL.DEVICE cuda", 1, "--device gives"),
        (f"{EVAL} model.pth data --set MODEL.WEIGHTS cut.pth", 1, "CKPT gives"),
        (f"{EVAL} model.pth data --set DATASETS.TEST other", 1, "DATA gives"),
        (f"{EVAL} model.pth data --set TEST.FALSE_ALARM_RATE 0.5", 1, "Resume its finished run"),
        (f"{PREDICT} --set SOLVER.BASE_LR 1", 1, "SOLVER.BASE_LR is read in training"),
        (f"{PREDICT} --set MODEL.WEIGHTS cut.pth", 1, "MODEL.WEIGHTS is read in training"),
        (f"{PREDICT} --set TEST.AUG.SCALES [1e9]", 1, "at most 8"),
        (f"{PREDICT} --set INPUT.MIN_SIZE_TEST 1{'0' * 400}", 1, "at most"),
        (f"{EXPORT} --set MODEL.GECO.ALPHA 1", 1, "MODEL.GECO.ALPHA is read in training"),
        (f"{EXPORT} --set TEST.AUG.ENABLED true", 1, "would have no effect"),
        (f"{EXPORT} --device cuda", 1, "would have no effect"),
        (f"{TRAIN} --set SEED 1{'0' * 30}", 1, "at most"),
        (f"{TRAIN} --set MODEL.VIT.NAME resnet18", 1, "no plain vision transformer"),
        (f"{TRAIN} --set MODEL.VIT.WIDTH 33", 1, "WIDTH"),
        (f"{TRAIN} --set MODEL.SEM_SEG_HEAD.MASK_DIM 1000000000000", 1, "at most"),
        ("train itself.yaml --output out", 1, "refers to the value that holds it"),
        ("study itself.yaml --output out", 1, "refers to the value that holds it"),
        ("train loop --output out", 1, "No config loop"),
        ("train micro.yaml --output loop", 1, "loop"),
        ("predict model.pth loop --output out", 1, "loop"),
        ("predict model.pth data/images --output loop", 1, "Too many levels of symbolic links"),
        ("predict model.pth looping --output out", 1, "looping/a.png cannot be opened"),
        ("export model.pth --output loop/a.onnx", 1, "Cannot write loop/a.onnx"),
    ],
)
def test_invalid_input_ends_with_a_message_and_a_status(capsys, command, status, message):
    assert run_cli(*shlex.split(command)) == status
    stderr = capsys.readouterr().err
    assert message in stderr and "Traceback" not in stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--config-file ''", "Name a config"),
        ("SEED", "KEY VALUE"),
        ("--eval-only", "MODEL.WEIGHTS"),
        ("--eval-only MODEL.WEIGHTS model.pth", "DATASETS.TEST"),
        (
            "--eval-only MODEL.WEIGHTS model.pth DATASETS.TEST data MODEL.VIT.TAPS (0,1,1,3)",
            "TAPS is [0, 1, 1",
        ),
        (
            "--eval-only MODEL.WEIGHTS model.pth DATASETS.TEST data MODEL.SEM_SEG_HEAD.NUM_CLASSES 3",
            "10 classes",
        ),
        ("--num-machines 2", "--dist-url"),
        ("--num-machines 2 --machine-rank 2", "numbered from 0"),
        ("--num-machines 2 --dist-url 127.0.0.1", "init_process_group failed"),
    ],
)
def test_train_net_rejects_invalid_options(capsys, options, message):
    assert run_train_net("--config-file", "micro.yaml", *shlex.split(options)) == 1
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_reported(capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        assert run_train_net("--config-file", "micro.yaml", "--num-machines", 2, "--dist-url", url) == 1
    assert f"init_process_group failed (init_method={url}" in capsys.readouterr().err


def test_train_net_trains_and_evaluates_as_geco_does(files, tmp_path):
    common = ["DATASETS.TRAIN", '("data",)', "DATASETS.TEST", '("data",)', "SOLVER.MAX_ITER", 2]
    with skip_plot_and_calibration():
        assert run_train_net("--config-file", "micro.yaml", "--resume", *common) == 0
    before = snapshot_directory("out")
    weights = ["MODEL.WEIGHTS", "out/model_final.pth"]
    assert run_train_net("--config-file", "micro.yaml", "--eval-only", *common, *weights) == 0
    assert run_cli("eval", "out/model_final.pth", "data", "--output", tmp_path) == 0
    assert snapshot_directory("out") == before
    expected = json.loads(before["results.json"][0])
    assert expected["data"].pop("training_overlap")["count"] == 5  # only training knows the training set
    for directory in (files / "out/inference", tmp_path):
        assert json.loads((directory / "results.json").read_text()) == expected


def test_other_training_data_drops_the_configs_test_sets(files, tmp_path):
    (tmp_path / "tested.yaml").write_text(f"_BASE_: {MICRO}\nDATASETS.TEST: [scenes_fog]\nSOLVER.MAX_ITER: 1")
    with skip_plot_and_calibration():
        assert run_cli("train", tmp_path / "tested.yaml", "--train", "other", "--output", "out") == 0
    assert (files / "out/model_final.pth").exists() and not (files / "out/results.json").exists()


def test_a_command_prints_nothing_as_it_exits():
    script = "from geco.command import run_command; run_command(lambda: __import__('geco.meta_arch'))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""


def test_a_mistyped_command_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit):
        main(["predcit"])
    assert "maybe you meant 'predict'" in capsys.readouterr().err
