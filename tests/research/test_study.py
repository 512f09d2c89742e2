import csv
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from PIL import Image
from scipy import stats

from geco.config import convert_to_dict, load_config
from geco.errors import GeCoError
from geco.research.study import runs as study
from geco.research.study.definition import list_shipped_studies, load_study
from geco.utils.io import lock_directory
from run_builders import write_blocks_dataset

STUB_COMMAND = (sys.executable, "-S", str(Path(__file__).parents[1] / "support" / "study_train_stub.py"))
STUDY = """
base: base.yaml
train: scenes_train
test: [scenes_fog, scenes_night]
set: {SOLVER: {MAX_ITER: 7}}
seeds: [0, 1, 2]
variants:
  wide: {MODEL.GECO.RADIUS: 3}
  off: {MODEL.GECO.RADIUS: 1}
baseline: off
"""


@pytest.fixture
def write_study(tmp_path):
    def write_study(text=STUDY):
        (tmp_path / "base.yaml").write_text("SOLVER: {BASE_LR: 0.5}")
        (tmp_path / "trial.yaml").write_text(text, encoding="utf-8")
        return str(tmp_path / "trial.yaml")

    return write_study


@pytest.fixture
def run_study(write_study, tmp_path, monkeypatch):
    """Return a function that runs a study with the stub trainer and lists the runs that it started."""

    def run_study(text=STUDY, overrides=(), jobs=1, plots=False, overwrite=False):
        started = tmp_path / "started.txt"
        started.write_text("")
        with monkeypatch.context() as patch:
            patch.setattr(study, "_POLL_SECONDS", 0.005)
            if not plots:
                patch.setattr(study, "draw_plots", lambda _: {})
            patch.setattr(study, "TRAIN_COMMAND", STUB_COMMAND)
            study.study(write_study(text), tmp_path, overrides=overrides, jobs=jobs, overwrite=overwrite)
        return started.read_text().splitlines()

    return run_study


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return {(r["variant"], r["dataset"], r["class"] or r["metric"]): r for r in csv.DictReader(file)}


def approximate_columns(row, *columns):
    return pytest.approx([float(row[column]) for column in columns], abs=1e-4)


def test_differences_are_paired_by_seed_as_in_scipys_paired_test(run_study, tmp_path):
    run_study(jobs=3)
    wide, off = [28, 41, 60], [26, 37, 50]
    row = read_rows(tmp_path / "summary.csv")["wide", "mean", "mIoU"]
    assert approximate_columns(row, "seeds", "mean", "std") == [3, 43, statistics.stdev(wide)]
    interval = stats.ttest_rel(wide, off).confidence_interval(0.95)
    assert approximate_columns(row, "difference", "difference_low", "difference_high") == [16 / 3, *interval]
    assert approximate_columns(
        read_rows(tmp_path / "summary.csv")["wide", "scenes_night", "AP"], "difference"
    ) == [4]
    assert approximate_columns(read_rows(tmp_path / "classes.csv")["wide", "scenes_fog", "road"], "mean") == [
        49
    ]
    assert "+5.33 [{:+.2f}, {:+.2f}]".format(*interval) in (tmp_path / "summary.md").read_text()


def test_runs_are_ordered_by_seed_and_finished_runs_are_skipped(run_study, tmp_path):
    assert run_study(STUDY.replace("1, 2]", "1]")) == ["off 0", "wide 0", "off 1", "wide 1"]
    assert run_study(overrides=[("MODEL.DEVICE", "cpu")]) == ["off 2", "wide 2"]
    assert run_study() == []
    cfg = load_config(tmp_path / "runs/wide/seed2/study_config.yaml")
    assert (cfg.SEED, cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER, cfg.MODEL.GECO.RADIUS) == (2, 0.5, 7, 3)
    assert (cfg.MODEL.DEVICE, cfg.DATASETS.TRAIN) == ("cpu", ["scenes_train"])


def test_a_failed_run_is_reported_and_retried(run_study, tmp_path, monkeypatch):
    monkeypatch.setenv("STUB_FAILS", "off 1")
    with pytest.raises(GeCoError, match=r"1 of 6 runs.*\noff, seed 1 .*console.log.*out of memory"):
        run_study()
    row = read_rows(tmp_path / "summary.csv")["wide", "mean", "mIoU"]
    assert approximate_columns(row, "seeds", "pairs", "difference") == [3, 2, 6]
    assert "**Not finished:** off (seed 1)" in (tmp_path / "summary.md").read_text()
    monkeypatch.delenv("STUB_FAILS")
    assert run_study() == ["off 1"]


def test_an_interrupted_study_starts_nothing_more_and_reports_what_finished(run_study, tmp_path, monkeypatch):
    def interrupt_third_run(*arguments, **options):
        if "seed1" in str(arguments):
            raise KeyboardInterrupt
        return start(*arguments, **options)

    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", interrupt_third_run)
    with pytest.raises(KeyboardInterrupt):
        run_study(jobs=3)
    assert "+2.00 (n=1)" in (tmp_path / "summary.md").read_text()


def test_a_run_with_a_different_config_is_rejected(run_study, tmp_path, monkeypatch):
    one_seed = STUDY.replace("[0, 1, 2]", "[0]")
    monkeypatch.setenv("STUB_FAILS", "wide")
    for radius, saves in (("3", ""), ("4", "yes")):  # a run that saved nothing may be corrected
        monkeypatch.setenv("STUB_SAVES", saves)
        with pytest.raises(GeCoError, match="did not finish"):
            run_study(one_seed.replace("RADIUS: 3", f"RADIUS: {radius}"))
    with pytest.raises(GeCoError, match=r"wide.seed0 .*RADIUS was 4.0 and is now 3.0"):
        run_study(one_seed)
    with pytest.raises(GeCoError, match=r"off.seed0 .*MAX_ITER was 7 and is now 8"):
        run_study(one_seed, [("SOLVER.MAX_ITER", "8")])
    assert (tmp_path / "started.txt").read_text() == ""


def test_a_run_without_its_input_digests_is_not_reused(run_study, tmp_path):
    one_seed = STUDY.replace("[0, 1, 2]", "[0]")
    run_study(one_seed)
    (tmp_path / "runs/wide/seed0/study_inputs.json").unlink()
    with pytest.raises(GeCoError, match=r"study_inputs\.json is missing.*--overwrite"):
        run_study(one_seed)
    assert run_study(one_seed, overwrite=True) == ["wide 0"]


def test_two_studies_cannot_use_the_same_directory(run_study, tmp_path):
    with lock_directory(tmp_path, ""), pytest.raises(GeCoError, match="still running"):
        run_study()


@pytest.mark.parametrize("edited", [False, True])
def test_a_user_written_summary_is_kept(run_study, tmp_path, edited):
    if edited:
        run_study(STUDY.replace("1, 2]", "]"))
    (tmp_path / "summary.md").write_text("My conclusions")
    with pytest.raises(GeCoError, match=r"summary\.md.*--overwrite"):
        run_study()
    assert (tmp_path / "summary.md").read_text() == "My conclusions"
    assert (tmp_path / "started.txt").read_text() == ""
    assert len(run_study(overwrite=True)) == 6 - 2 * edited


@pytest.mark.parametrize("use", ["scenes_train", "scenes_fog"])
@pytest.mark.parametrize("change", ["pixel", "description"])
def test_a_run_whose_data_has_changed_is_not_reused(run_study, tmp_path, use, change):
    data = Path(write_blocks_dataset(tmp_path / "data"))
    label = Image.open(data / "labels/0.png").copy()
    (data / "labels/0.png").unlink()
    label.save(data / "labels/0.bmp")  # whose size no edit changes
    text = STUDY.replace(use, str(data)).replace("1, 2]", "]")
    assert len(run_study(text)) == 2
    os.utime(data / "labels/0.bmp")
    assert run_study(text) == []
    if change == "pixel":
        label.putpixel((0, 0), (label.getpixel((0, 0)) + 1) % 3)
        label.save(data / "labels/0.bmp")
    else:
        (data / "dataset.yaml").write_text("classes: [{name: road, value: 1}, {name: sky, value: 0}, car]")
    with pytest.raises(GeCoError, match="data has changed"):
        run_study(text)
    assert len(run_study(text, overwrite=True)) == 2


def test_a_sweep_reports_published_metrics_and_escapes_names(run_study, tmp_path, capsys):
    text = STUDY.partition("variants")[0] + (
        "variants: {'=../$x^^$|[/b]': }\n"
        "sweep: {key: MODEL.GECO.RADIUS, values: [1, 2.5]}\n"
        "baseline: 1\n"
        "mean: [scenes_night]\n"
        "published: {source: A paper, figures: {2.5: {mean: {mIoU: 67.7}, scenes_fog: {IoU: {road: 93}}}}}"
    )
    assert run_study(text, plots=True)[:3] == ["radius_1 0", "x_b 0", "radius_2.5 0"]
    summary = read_rows(tmp_path / "summary.csv")
    row = summary["RADIUS=2.5", "mean", "mIoU"]
    assert approximate_columns(row, "mean", "difference", "published") == [30 + 20 / 3, 4, 67.7]
    assert ("'=../$x^^$|[/b]", "mean", "mIoU") in summary
    page = (tmp_path / "summary.md").read_text()
    assert all(part in page for part in ("mean, quoted", "67.7 |", "A paper", r"| =../\$x^^\$\|\[/b\] |"))
    assert "93.0" in (tmp_path / "classes.md").read_text()
    assert "|[/b]" in capsys.readouterr().out
    assert sorted(path.stem for path in tmp_path.glob("*.png")) == ["AP", "FPR95", "mIoU"]
    assert (0, 0x72, 0xB2) in {
        rgb for _, rgb in Image.open(tmp_path / "mIoU.png").convert("RGB").getcolors(2**20)
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds:", "seed:", "unknown key `seed`. Did you mean `seeds`"),
        ("[0, 1, 2]", "3", "`seeds` is '3', but must be a list"),
        ("[0, 1, 2]", "[-1]", "`seeds.0` is '-1', but must be at least 0"),
        ("[0, 1, 2]", "[1, 01]", "Seed 1 appears twice"),
        ("wide:", "off:", "(off appears twice|repeats off)"),
        ("wide:", "Off:", "(off appears twice|repeats off)"),
        ("RADIUS: 3", "RADIUS: 1", "wide and off have the same config"),
        ("RADIUS: 3", "RADUIS: 3", "Variant wide.*Did you mean MODEL.GECO.RADIUS"),
        ("GECO.RADIUS: 3", "VIT.MODE: frozen", "Variant wide.*ENABLED to false"),
        ("MODEL.GECO.RADIUS: 3", "SEED: 3", "under `seeds`"),
        ("baseline: off", "baseline: none", "not one of the variants: wide, off"),
        ("baseline: off", "mean: [scenes_rain]", "scenes_rain, which is not a test set"),
        ("baseline: off", "sweep: {key: MODEL.GECO.ALPHA}", "`sweep.values` is missing"),
        ("baseline: off", "published: {figures: {off: {mean: {mIoU: 1}}}}", "`published.source` is missing"),
        (
            "baseline: off",
            "published: {source: s, figures: {off: {a: {AP: 5%}}}}",
            "a.AP` is '5%', but must be a number",
        ),
        ("baseline: off", "published: {source: s, figures: {off: {mean: {AP: 5}}}}", "only mIoU"),
        ("[scenes_fog, scenes_night]", "[]", "no data to test on"),
        ("scenes_night", "no_such_directory", "no_such_directory"),
        ("scenes_train", "$NOT_SET_ANYWHERE/a", "not set"),
        ("base.yaml", "[", "trial.yaml"),
    ],
)
def test_an_invalid_study_is_rejected_before_any_run(run_study, tmp_path, old, new, message):
    with pytest.raises(GeCoError, match=message):
        run_study(STUDY.replace(old, new))
    assert not (tmp_path / "runs").exists()


def test_variables_are_expanded_and_a_windows_file_reads_the_same(write_study, monkeypatch):
    monkeypatch.delenv("DETECTRON2_DATASETS", raising=False)
    monkeypatch.setenv("DATA_ROOT", "/my data")
    text = STUDY.replace("scenes_train", "[$DETECTRON2_DATASETS/a, '${DATA_ROOT}/$$b']")
    definition = load_study(write_study(text))
    assert definition.configs["off"]["DATASETS"]["TRAIN"] == ["datasets/a", "/my data/$b"]
    assert load_study(write_study("\ufeff" + text.replace("\n", "\r\n"))) == definition


@pytest.mark.parametrize("name", list_shipped_studies())
def test_shipped_studies_load_by_name(name):
    definition = load_study(name)
    for config in definition.configs.values():
        assert convert_to_dict(load_config(yaml.safe_load(yaml.safe_dump(config)))) == config
        # An adaptive λ would cancel what the paper's tables vary.
        assert not definition.published or config["MODEL"]["GECO"]["GRADIENT_SHARE"] == 0
