"""A failure after the last step loses no training."""

from unittest import mock

import pytest

from geco import train
from geco.errors import GeCoError
from geco.inference.segmenter import Segmenter
from run_builders import list_saved_steps, make_run_config, skip_plot_and_calibration, write_blocks_dataset


@pytest.mark.parametrize(
    ("error", "cause", "exit_status"),
    [
        (RuntimeError("out of memory"), "RuntimeError: out of memory", 1),
        (GeCoError("a.png is damaged."), "a.png is damaged", 1),
        (KeyboardInterrupt(), "Interrupted", 130),
    ],
)
def test_message_and_log_name_the_cause_and_resume_finishes(error, cause, exit_status, tmp_path):
    output = tmp_path / "run"
    cfg = make_run_config(write_blocks_dataset(tmp_path / "data"), output, SOLVER__MAX_ITER=1)
    with mock.patch.object(Segmenter, "calibrate", side_effect=error), pytest.raises(BaseException) as raised:
        train(cfg)
    for text in (str(raised.value), (output / "log.txt").read_text()):
        assert cause in text and f"geco train --output {output} --resume" in text
    assert raised.value.exit_status == exit_status
    with skip_plot_and_calibration():
        train(output=output, resume=True, device="cpu")
    assert (output / "model_final.pth").is_file() and list_saved_steps(output) == [1]
