#!/usr/bin/env bash
# The demo runs outside the checkout, installed from a built wheel and from a git URL.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
python="$repository/.venv/bin/python"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$python" -m build --outdir dist "$repository" >/dev/null  # the wheel is built from the sdist
libraries=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
for source in dist/*.whl "git+file://$repository"; do
    rm -rf env picture.png flash.png
    "$python" -m venv --without-pip env
    # A plain path lends the dependencies and skips their .pth files, so the checkout is unseen.
    echo "$libraries" >"$(env/bin/python -c 'import site; print(site.getsitepackages()[0])')/lent.pth"
    env/bin/python -m pip install --quiet --disable-pip-version-check --no-deps --ignore-installed "$source"
    env/bin/emu-gen generate "a green square" --model demo --seed 0 -o picture.png
    env/bin/emu-gen generate "a green square" --model demo-flash --seed 0 -o flash.png
    env/bin/python - <<'PYTHON'
import importlib.util
import sys
from PIL import Image
from emu_gen.demo import judge

assert judge.__file__.startswith(sys.prefix), judge.__file__
assert importlib.util.find_spec("emu_gen.demo.train") is None, "only a checkout trains the demo"
for name in ("picture.png", "flash.png"):
    [shape] = judge.read(Image.open(name))
    assert (shape.colour, shape.kind) == ("green", "square"), shape
PYTHON
done
