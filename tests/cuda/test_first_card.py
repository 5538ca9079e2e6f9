"""scripts/first_card.py on the null GPU, at full size: one step of each part. FULL=1 runs all."""

import os

from tests.bench.first_card import ROOT, SCRIPT, bare_python, lines_of, values_of
from tests.cuda import null_gpu
from tests.cuda.cards import CARDS

STEPS = (
    "tests.engine.sampling",
    "demo.demo-flash.int4",
    "passes.full.int4",
    "diagonal.full-flash.int4",
    "vq",
    "race.int4",
)
# Every process of the script needs the stand-in for cuDNN, so Python installs it as it starts.
STARTUP = f"""
from pathlib import Path
exec(Path({str(ROOT / "tests/bare/sitecustomize.py")!r}).read_text())
null_gpu = {{"__file__": {null_gpu.__file__!r}}}
exec(Path(null_gpu["__file__"]).read_text(), null_gpu)
cudnn = null_gpu["replace_cudnn"]()
"""


def test_every_part_runs_to_its_end(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STARTUP)
    only = [] if os.environ.get("FULL") == "1" else ["--only", ",".join(STEPS)]
    done = bare_python(
        *(SCRIPT, tmp_path, "--seconds", 10**5, "--pictures", 1, *only),
        cwd=tmp_path,
        first_on_path=[tmp_path],
        **null_gpu.environment(*CARDS[80]),
    )
    # The null GPU computes nothing, so tests of values fail, and so does the script.
    found, log = values_of(tmp_path), (tmp_path / "log.txt").read_text()[-4000:]
    assert "To go on" not in done.stdout and not done.stderr, done.stdout + done.stderr + log
    assert all(found[f"{step}/finished"] for step in STEPS)
    assert not [line for line in lines_of(tmp_path) if "ModuleNotFoundError" in line["detail"]]
    assert found["passes.full.int4/fast_paths.refused"] == 0
    assert found["demo.demo-flash.int4/fast_paths.refused"] == 0
    assert any(id_.startswith("race.int4/int4_matrix") for id_ in found)
    for id_ in ("passes.full.int4/pass.64", "diagonal.full-flash.int4/picture", "vq/vq.decode"):
        assert found[id_] > 0
