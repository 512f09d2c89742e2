"""A stub of `geco train` for the study tests. Its metrics are a function of the seed and the radius."""

import json
import os
import re
import sys
from pathlib import Path

config, flag, output, resume = sys.argv[1:5]
assert (flag, resume) == ("--output", "--resume")
text, directory = Path(config).read_text(), Path(output)
seed = int(re.search(r"^SEED: (.*)", text, re.M)[1])
radius = float(re.search(r" RADIUS: (.*)", text)[1])

with (directory.parents[2] / "started.txt").open("a") as file:
    print(directory.parent.name, seed, file=file)
if os.environ.get("STUB_FAILS") in (directory.parent.name, f"{directory.parent.name} {seed}"):
    if os.environ.get("STUB_SAVES"):
        (directory / "model_0000009.pth").touch()
    sys.exit("out of memory")

score = 30 + 10 * seed + radius * (1 + seed**2)  # seeds differ by far more than variants do
results = {
    "scenes_fog": {"mIoU": score, "IoU": {"road": score + 1, "=a|$b_$": None if seed else 5.0}},
    "scenes_night": {"mIoU": score - 10, "IoU": {"road": score - 9}, "AP": 2 * radius, "FPR95": 9.0},
    "mean": {"mIoU": score - 5},
}
(directory / "results.json").write_text(json.dumps(results))
