"""Trains the demo model from nothing, or demo-flash from it. Every random choice is seeded."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from random import Random

import torch
from safetensors.torch import load_file

from emu_gen.demo.train import flash, folder, language, pictures
from emu_gen.demo.train.codes import Codes
from emu_gen.demo.train.examples import Examples
from emu_gen.demo.train.flash_examples import FlashExamples
from emu_gen.io.progress import ProgressBar

STEPS = {"language": 4000, "encoder": 3000, "decoder": 4000, "flash": 3000}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m emu_gen.demo.train", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("outputs/demo"), metavar="DIR")
    for part, steps in STEPS.items():
        parser.add_argument(
            f"--{part}-steps", type=int, default=steps, metavar="N", help=f"default: {steps}"
        )
    parser.add_argument(
        "--flash", action="store_true", help="post-train the shipped demo to decode along diagonals"
    )
    options = parser.parse_args(arguments)
    if min(getattr(options, f"{part}_steps") for part in STEPS) < 1:
        parser.error("each part needs at least one step")
    output = options.output.expanduser()
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{output}: {error.strerror}. Give -o a folder that can be written.")

    if options.flash:
        _train_flash(options.flash_steps, output)
    else:
        _train_demo(options, output)
    model = f"{output} --vq demo" if options.flash else output
    print(f"Wrote {output}. Try: emu-gen generate 'a red circle' --model {model}")


def _train_demo(options: argparse.Namespace, output: Path) -> None:
    codes = Codes()
    examples = Examples(codes, Random(0))
    torch.manual_seed(0)
    learner = language.Learner(codes, examples.vocabulary)
    steps = options.language_steps
    _run("language model", language.train(learner, examples, steps), steps)

    torch.manual_seed(0)
    vq = pictures.build(codes)
    steps = options.encoder_steps
    _run("encoder", pictures.train_encoder(vq, codes, steps), steps)
    steps = options.decoder_steps
    _run("decoder", pictures.train_decoder(vq, codes, steps), steps)

    folder.write(learner.tensors(), vq, output)


def _train_flash(steps: int, output: Path) -> None:
    codes = Codes()
    examples = FlashExamples(codes, Random(0))
    torch.manual_seed(0)
    raster = load_file(Path(__file__).parents[1] / "model" / folder.SHARD)
    learner = flash.FlashLearner(raster, codes, examples.vocabulary)
    _run("diagonals", flash.train(learner, examples, steps), steps)
    folder.write_flash(learner.tensors(), codes.size, output)


def _run(name: str, training: Iterator[dict[str, float]], steps: int) -> None:
    with ProgressBar(training, name, steps, unit="step") as bar:
        for losses in bar:
            bar.set_postfix(losses, refresh=False)


if __name__ == "__main__":
    torch.set_num_threads(1)  # with more, sums are split differently and the weights differ
    torch.set_flush_denormal(True)  # vanishing gradients are otherwise very slow on a CPU
    main()
