"""Reading config files and overrides."""

import os

import pytest

from geco.config import KEYS, convert_to_dict, flatten_config, load_config, parse_key_value_pairs
from geco.errors import GeCoError

TEXT = "_BASE_: tiny\nDATASETS:\n  TRAIN: [Straße]\nSOLVER:\n  BASE_LR: 1e-4\n"


@pytest.fixture
def load_text(tmp_path):
    def load_text(content):
        (tmp_path / "custom.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "custom.yaml")

    return load_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_byte_order_marks_and_line_ends_change_nothing(load_text, encoding, newline):
    expected = load_config("tiny", [("DATASETS.TRAIN", ["Straße"]), ("SOLVER.BASE_LR", 0.0001)])
    assert load_text(TEXT.replace("\n", newline).encode(encoding)) == expected


def test_a_config_overrides_its_base_and_overrides_come_last(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "first.yaml").write_text("_BASE_: tiny\nSEED: 1\nSOLVER: {MAX_ITER: 1, IMS_PER_BATCH: 1}")
    (tmp_path / "sub/second.yaml").write_text(
        "_BASE_: ../first.yaml\nSOLVER: {MAX_ITER: 2, IMS_PER_BATCH: 2}"
    )
    cfg = load_config(tmp_path / "sub/second.yaml", [("SOLVER.MAX_ITER", "3")])
    assert (cfg.MODEL.MASK_FORMER.DEC_LAYERS, cfg.SEED, cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.MAX_ITER) == (
        4,
        1,
        2,
        3,
    )


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.MAX_ITER", "40_000", 40000),
        ("SEED", "010", 10),
        ("MODEL.GECO.ENABLED", "False", False),
        ("MODEL.GECO.ENABLED", "off", False),
        ("INPUT.CROP.SIZE", "(64, 96)", [64, 96]),
        ("INPUT.CROP.SIZE", "[64,96]", [64, 96]),
        ("DATASETS.TEST", '("a",)', ["a"]),
        ("DATASETS.TEST", "[2024_01, no, 1.10, 2024-01-31]", ["2024_01", "no", "1.10", "2024-01-31"]),
        ("DATASETS.TEST", "data/a", ["data/a"]),
        ("DATASETS.TEST", "", []),
        ("OUTPUT_DIR", "~/runs", os.path.expanduser("~/runs")),
    ],
)
def test_a_value_means_the_same_in_a_file_and_on_the_command_line(load_text, key, text, expected):
    for cfg in (load_text(f"{key}: {text}"), load_config({}, [(key, text)])):
        assert load_text(cfg.dump()) == load_config(convert_to_dict(cfg)) == cfg
        for part in key.split("."):
            cfg = cfg[part]
        assert (cfg, type(cfg)) == (expected, type(expected))


def test_a_group_may_be_empty(load_text):
    assert load_text("SOLVER:\n#  MAX_ITER: 5\n") == load_config({})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("SOLVER: {MAX_ITERS: 5}", "Unknown config key SOLVER.MAX_ITERS .* Did you mean SOLVER.MAX_ITER"),
        ("SOLVER: 5", "SOLVER in .* is a group"),
        ("SOLVER: {MAX_ITER: 1.5}", "an integer"),
        ("SOLVER: {MAX_ITER: true}", "an integer"),
        ("SOLVER: {NOMINAL_ITER: 0}", "at least 1"),
        ("SOLVER: {BASE_LR: nan}", "finite"),
        ("SOLVER:\n  BASE_LR: 0,001", "a number"),
        ("TEST: {FALSE_ALARM_RATE: 5}", "at most 1"),
        ("INPUT: {CROP: {SIZE: 512}}", "list of 2"),
        ("MODEL: {VIT: {MODE: LoRA}}", "one of lora, frozen, full"),
        ("MODEL: {GECO: {ENABLED: maybe}}", "true or false"),
        ("DATASETS: {OUTLIERS: [a, b]}", "one name"),
        ("SOLVER: {MAX_ITER: 5}\nSEED: 1\nSOLVER: {BASE_LR: 1}", "line 3 repeats SOLVER"),
        ("SOLVER:\n\tMAX_ITER: 5", "(?s)not plain YAML.*line 2"),
        ("OUTPUT_DIR: Straße".encode("cp1252"), "not plain YAML"),
        ("", "is not a config"),
        (
            "a: &a [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1 or ""}, ' * 9}]\n" for n in range(1, 12)),
            "more than",
        ),
        ("SEED: " + "[" * 5000, "not plain YAML"),
        ("_BASE_: custom.yaml", "inherits from itself"),
        ("_BASE_: tinny", "_BASE_ in .*No config tinny.* tiny"),
    ],
)
def test_an_error_names_the_file_and_the_cause(load_text, content, message):
    with pytest.raises(GeCoError, match=message) as caught:
        load_text(content)
    assert "custom.yaml" in str(caught.value)


def test_python_tags_never_run_even_in_a_base(load_text, tmp_path):
    (tmp_path / "base.yaml").write_text(f"SEED: !!python/object/apply:os.mkdir ['{tmp_path}/ran']")
    with pytest.raises(GeCoError, match=r"base\.yaml is not plain YAML"):
        load_text("_BASE_: base.yaml")
    assert not (tmp_path / "ran").exists()


def test_overrides_come_in_pairs():
    assert parse_key_value_pairs(["SEED", "1", "OUTPUT_DIR", "a"]) == [("SEED", "1"), ("OUTPUT_DIR", "a")]
    with pytest.raises(GeCoError, match="KEY VALUE"):
        parse_key_value_pairs(["SEED=1"])


def test_the_schema_and_the_defaults_have_the_same_keys():
    assert {key for key, _ in flatten_config(load_config({}))} == KEYS.keys()


def test_anchors_and_merges_work(load_text):
    cfg = load_text(
        "MODEL:\n  GECO: &off {ENABLED: no}\nSOLVER:\n  AMP: {<<: *off}\nDATASETS: {OUTLIERS: null}"
    )
    assert (cfg.MODEL.GECO.ENABLED, cfg.SOLVER.AMP.ENABLED, cfg.DATASETS.OUTLIERS) == (False, False, "")
