"""What quantising costs in quality. A busy machine gives the same figures: none is a timing."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from emu_gen.bench.model import runnable_schemes
from emu_gen.bench.report import Figure
from emu_gen.checkpoint.load import load_model
from emu_gen.checkpoint.preflight import inspect
from emu_gen.engine.forward import Forward
from emu_gen.engine.spec import JobSpec
from emu_gen.engine.work import Feed
from emu_gen.errors import OptionError
from emu_gen.families.catalog import DEMO
from emu_gen.model.placement import choose_device
from emu_gen.options import ModelOptions
from emu_gen.pipeline import Pipeline
from emu_gen.pipeline.plan import make_plan
from emu_gen.request import Request
from emu_gen.stream.parser import ImageSegment, parse
from emu_gen.stream.vocabulary import Vocabulary
from emu_gen.stream.wavefront import feeding_passes

PROMPTS = ("a red fox in deep snow", "a street market at night", "a poster that says OPEN")
_CODES = 256  # scored a picture. Each keeps 0.5 MiB of the real model's scores in host memory
_PICTURES = 100  # for each of the demo's scores
_CHUNK = 256  # tokens of a branch in a pass


def kl_divergence(exact: Tensor, other: Tensor) -> float:
    """Logits [rows, choices] -> the mean over rows, in nats."""
    exact, other = exact.log_softmax(-1), other.log_softmax(-1)
    return float((exact.exp() * (exact - other)).sum(-1).mean())


def divergences(options: ModelOptions, size: tuple[int, int] | None = None) -> Iterator[Figure]:
    """Each scheme's guided distribution of codes against the unquantised one, before top-k.

    All read the pictures that the unquantised model draws. One model is in memory at a time.
    """
    checkpoint = inspect(options)
    if checkpoint.scheme is not None:
        raise OptionError("model", f"is stored as {checkpoint.scheme}. Give unquantised weights.")
    prompts = checkpoint.settings.examples.get("t2i", PROMPTS)
    requests = [Request(text, seed=seed, size=size) for seed, text in enumerate(prompts)]
    plain = replace(options, quantize=None, kv_cache=None, compile=False)
    pipeline = Pipeline.load(plain, requests)
    placement = pipeline.placement
    drawn = [
        (make_plan(result.request, checkpoint).spec([]), result.tokens)
        for result in pipeline.generate_all(requests)
    ]
    del pipeline
    gc.collect()  # its graphs refer back to it

    def logits(scheme: str | None) -> list[Tensor]:
        """With each kind of cache."""
        # The gains that loading folds for the int8 cache change nothing for the other.
        model = load_model(checkpoint, replace(placement, quantize=scheme, kv_cache="int8"))
        forwards = (Forward(model, replace(placement, kv_cache=cache)) for cache in (None, "int8"))
        return [
            torch.cat([guided_logits(forward, checkpoint.vocabulary, *one) for one in drawn])
            for forward in forwards
        ]

    def figure(id_: str, precision: str, other: Tensor) -> Figure:
        label = f"KL divergence of {checkpoint.name}'s codes, {precision}"
        return Figure(f"kl.{id_}", label, kl_divergence(exact, other), "nats")

    exact, cached = logits(None)
    yield figure("int8_cache", "unquantised with int8 cache", cached)
    for scheme in runnable_schemes(placement.device):
        alone, cached = logits(scheme)
        yield figure(scheme, scheme, alone)
        yield figure(f"{scheme}.int8_cache", f"{scheme} with int8 cache", cached)


@torch.inference_mode()
def guided_logits(
    forward: Forward, vocabulary: Vocabulary, spec: JobSpec, tokens: Sequence[int]
) -> Tensor:
    """[codes, codebook_size] on the CPU: the scores of this picture's codes, at `spec`'s lag."""
    [grid] = [one.grid for one in parse(tokens, vocabulary) if isinstance(one, ImageSegment)]
    passes = feeding_passes(grid, spec.lag) if spec.lag else []
    tokens = tokens[: tokens.index(vocabulary.image_end)]
    image = tokens[tokens.index(vocabulary.image_start) :]  # all that the other branch is told
    # Counted from the end, where the branches agree. A code is drawn after the token before it.
    places = [n - len(image) - 1 for n, token in enumerate(image) if token >= vocabulary.first_code]
    places = places[:: max(1, len(places) // _CODES)]
    prefixes = [*spec.prompt.conditional, *tokens[: -len(image)]], spec.prompt.unconditional
    conditional, unconditional = _hidden(forward, prefixes, image, passes)[:, places]
    guided = unconditional + spec.guidance * (conditional - unconditional)
    return forward.model.code_logits(guided).cpu()


def _hidden(
    forward: Forward, prefixes: Sequence[Sequence[int]], image: Sequence[int], passes: Sequence[int]
) -> Tensor:
    """[2, the image's tokens, width]. The branches receive the image in pairs, as in the engine.

    Its last tokens are fed in the order of their `passes`, which decides what they see.
    """
    order = torch.tensor([0] * (len(image) - len(passes)) + [*passes]).argsort(stable=True)
    room = max(map(len, prefixes)) + len(image)
    starts, chunks = (1, 1 + room), []
    forward.reserve(1 + 2 * room)
    for prefix, start in zip(prefixes, starts, strict=True):
        for n in range(0, len(prefix), _CHUNK):
            forward([Feed(prefix[n : n + _CHUNK], start, n)])
    for index, chunk in enumerate(order.split(_CHUNK)):
        tokens = [image[n] for n in chunk]
        first, second = (
            Feed(tokens, start, length + index * _CHUNK, (chunk + length).tolist())
            for start, length in zip(starts, map(len, prefixes), strict=True)
        )
        hidden = forward([first._replace(paired=range(len(tokens))), second])
        chunks.append(hidden.unflatten(0, (2, -1)))
    return torch.cat(chunks, dim=1)[:, order.argsort()]


def demo_scores(device: str | None) -> Iterator[Figure]:
    """In float32, and under each scheme with the int8 cache, which should cost 3 points at most."""
    from emu_gen.demo.score import evaluate

    def scores(**options: Any) -> dict[str, float]:
        pipeline = Pipeline.load(ModelOptions(model=DEMO, device=device, **options))
        return {task: 100 * share for task, share in evaluate(pipeline, _PICTURES).items()}

    exact = scores(dtype="float32")
    for task, score in exact.items():
        yield Figure(f"score.{task}.float32", f"the demo's score, {task}, float32", score, "%")
    for scheme in runnable_schemes(choose_device(device)):
        for task, score in scores(quantize=scheme, kv_cache="int8").items():
            label = f"the demo's score, {task}, {scheme} with int8 cache"
            yield Figure(
                f"score.{task}.{scheme}", label, score, "%", ("≥", round(exact[task] - 3, 1))
            )
