"""Short runs on the tiny checkpoint."""

import json

from tests.systems import read_tensors


def command(data, model, output, *flags):
    usual = ["--device", "cpu", "--area", "48x48", "--steps", 4, "--batch-size", 3, "--samples", 0]
    usual += ["--learning-rate", 1e-3, "--held-out", 1, "--unconditional", 0.3]
    return [str(one) for one in ("train", data, "--model", model, "-o", output, *usual, *flags)]


def distill_command(model, output, *flags):
    usual = ["--device", "cpu", "--area", "64x64", "--steps", 4, "--batch-size", 3, "--samples", 0]
    usual += ["--learning-rate", 1e-3, "--held-out", 1, "--unconditional", 0.3]
    usual += ["--lag", 2, "--pictures", 6]
    return [str(one) for one in ("distill", "--model", model, "-o", output, *usual, *flags)]


def step_in(folder):
    return json.loads((folder / "emu_gen_training.json").read_bytes())["step"]


def weights(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in read_tensors(path).items()}


def assert_same_weights(one, other):
    """In each tensor, to a thousandth of what one step moves a weight by. It takes the root mean
    square, since Adam magnifies the rounding of the few gradients that are almost zero."""
    one, other = weights(one), weights(other)
    assert one and one.keys() == other.keys()
    assert max((one[name] - other[name]).square().mean().sqrt() for name in one) < 1e-6
