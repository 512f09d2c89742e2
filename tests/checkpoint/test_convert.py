import shutil
import zipfile

import numpy as np
import pytest
import torch

from authors_builders import CONFIG_TEXT, GRID, RANK, AuthorsModel, save_authors_checkpoint
from geco import Segmenter
from geco.checkpoint import Checkpoint
from geco.commands.convert import convert
from geco.errors import GeCoError


@pytest.fixture(scope="module")
def authors():
    return AuthorsModel()


def test_converted_model_matches_the_reference_implementation(authors, tmp_path):
    convert(
        save_authors_checkpoint(tmp_path / "source.pth", authors.state_dict()), tmp_path / "converted.pth"
    )
    segmenter = Segmenter.load(tmp_path / "converted.pth", "cpu", [("SOLVER.AMP.ENABLED", False)])
    image = np.random.default_rng(0).integers(256, size=(16 * GRID, 16 * GRID, 3), dtype=np.uint8)
    expected = authors.compute_class_map(image)
    assert expected.std((1, 2)).min() > 1e-3
    torch.testing.assert_close(segmenter.predict_maps(image)["class_map"], expected, atol=1e-5, rtol=1e-4)

    assert segmenter.classes[::9] == ["road", "terrain", "bicycle"]
    assert Checkpoint.load(tmp_path / "converted.pth").backbone is None
    assert segmenter.cfg.MODEL.VIT.MODE == "lora"
    assert segmenter.scale((2048, 4096)) == (1024, 2048)


def test_nothing_in_the_file_is_executed(authors, tmp_path):
    marker = tmp_path / "marker"

    class Touch:
        def __reduce__(self):
            return open, (str(marker), "w")

    text = f"{CONFIG_TEXT}file = open({str(marker)!r}, 'w')"
    source = save_authors_checkpoint(tmp_path / "source.pth", authors.state_dict(), text, hook=Touch())
    convert(source, tmp_path / "converted.pth")
    assert not marker.exists()


def test_without_a_config_alpha_is_the_rank_and_a_warning_is_logged(authors, tmp_path, caplog):
    convert(
        save_authors_checkpoint(tmp_path / "source.pth", authors.state_dict(), None),
        tmp_path / "converted.pth",
    )
    assert Checkpoint.load(tmp_path / "converted.pth").config["MODEL"]["VIT"]["LORA"]["ALPHA"] == RANK
    assert "does not state" in caplog.text


@pytest.mark.parametrize(
    ("setting", "changes", "message"),
    [
        ("r=16", {}, f"rank {RANK}, but its config says 16"),
        ("merge_weights=True", {}, "merge_weights"),
        ("", {"decode_head.cls_embed.weight": torch.zeros(9, 64)}, "8 classes"),
        ("", {"backbone.model.pos_embed": None}, "no weight for backbone.pos_embed"),
        ("", {"backbone.model.blocks.3.norm1.bias": None}, r"such as backbone\.blocks\.3\.norm1\.bias"),
        ("", {"backbone.model.register_tokens": torch.zeros(4)}, "register_tokens"),
    ],
)
def test_a_different_model_is_rejected(authors, tmp_path, setting, changes, message):
    state = {key: value for key, value in (authors.state_dict() | changes).items() if value is not None}
    text = CONFIG_TEXT.replace(f"r={RANK}", setting or f"r={RANK}")
    with pytest.raises(GeCoError, match=message):
        convert(save_authors_checkpoint(tmp_path / "source.pth", state, text), tmp_path / "converted.pth")
    assert not (tmp_path / "converted.pth").exists()


def test_invalid_files_get_specific_messages(authors, micro_checkpoint, tmp_path):
    intact = save_authors_checkpoint(tmp_path / "intact.pth", authors.state_dict())
    (tmp_path / "cut.pth").write_bytes(intact.read_bytes()[:100_000])
    with zipfile.ZipFile(intact) as archive:
        method_offset = archive.start_dir + 10  # of the first entry's compression method
    corrupted = bytearray(intact.read_bytes())
    corrupted[method_offset] = zipfile.ZIP_DEFLATED
    (tmp_path / "corrupted.pth").write_bytes(corrupted)
    torch.save(authors.vit, tmp_path / "backbone.pth")
    shutil.copy(micro_checkpoint, tmp_path / "geco.pth")
    messages = {
        "absent": "no file",
        "cut": "truncated",
        "corrupted": "damaged",
        "backbone": "no `state_dict`",
        "geco": "already",
        "intact": "replace the input",
    }
    for name, message in messages.items():
        with pytest.raises(GeCoError, match=message):
            convert(tmp_path / f"{name}.pth", intact, overwrite=True)
