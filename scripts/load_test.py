"""Loads a server that it starts on loopback, prints its figures, and exits 1 if a target is missed.

soak        many callers, some malformed and some hanging up; every picture is checked
throughput  8 callers beside 1, at window 1
previews    the engine's time for a picture that the page watches, beside one that no one does
unfair      how long a small request waits beside greedy, oversized and stalled callers
"""

import argparse
import base64
import http.client
import io
import logging
import random
import re
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from load.server import ANSWER, EDIT, GENERATE, Server, show, started
from load.unfair import unfair
from PIL import Image, ImageDraw

# The demo samples so fast beside its VQ network that it would never earn a preview.
SLOWED = ("--window", "1", "--quantize", "fp8")
PROMPTS = ["a red circle", "a blue square", "a yellow square above a purple triangle"]
MALFORMED = [
    (GENERATE, b'{"prompt": "cut'),
    (GENERATE, {"prompt": ""}),
    (GENERATE, {"prompt": "a", "size": "99999x99999"}),
    (GENERATE, {"prompt": "a", "background": "transparent"}),
    (EDIT, {"prompt": "a", "image": "data:image/png;base64,AAAA"}),
]


def reference(seed: int) -> bytes:
    image, corner = Image.new("RGB", (160, 160), "white"), 10 + seed % 70
    ImageDraw.Draw(image).ellipse((corner, 40, corner + 60, 100), "red")
    image.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def options_for(seed: int) -> dict[str, Any]:
    """A quarter are edits."""
    if seed % 4:
        return {"prompt": PROMPTS[seed % len(PROMPTS)], "seed": seed}
    return {"prompt": "make the circle green", "seed": seed, "images": [reference(seed)]}


def attempt(server: Server, seed: int, kind: str) -> tuple[int | None, bytes | None]:
    """The status, which is None if there was none, and the picture's pixels."""
    body = options_for(seed) | ({"stream": True, "partial_images": 1} if seed % 3 == 0 else {})
    if images := body.pop("images", None):
        body["image"] = f"data:image/png;base64,{base64.b64encode(images[0]).decode()}"
    route = EDIT if images else GENERATE
    try:
        if kind == "malformed":
            return server.call(*MALFORMED[seed % len(MALFORMED)])[0], None
        if kind == "hanging up":
            slow = body | {
                "window": 1,
                "stream": seed % 2 == 0,
                "partial_images": 3 * (1 - seed % 2),
            }
            with closing(server.send(route, slow)) as connection:
                if slow["stream"]:  # leaves in the middle of its picture
                    with connection.getresponse() as response:
                        next(line for line in response if line.startswith(b"event:"))
                else:  # leaves the queue
                    time.sleep(0.1)
            return None, None
        status, text = server.call(route, body)
    except (OSError, http.client.HTTPException):
        return None, None
    if status != 200 or "event: error" in text:
        return 500 if status == 200 else status, None
    data = re.findall(r'"b64_json": "([^"]+)"', text)[-1]
    return status, Image.open(io.BytesIO(base64.b64decode(data))).tobytes()


def soak(server: Server, args: argparse.Namespace) -> list[bool]:
    tenth = args.requests // 10
    kinds = ["malformed", "hanging up"] * tenth + ["good"] * (args.requests - 2 * tenth)
    random.Random(0).shuffle(kinds)
    memory, before = [], server.metrics()

    def call(seed: int) -> tuple[int | None, bytes | None]:
        outcome = attempt(server, seed, kinds[seed])
        memory.append(server.mebibytes())
        return outcome

    with ThreadPoolExecutor(args.callers) as callers:
        outcomes = list(callers.map(call, range(args.requests)))
    time.sleep(2)
    after = server.metrics()
    counted = {name: n for name, n in (after - before).items() if name.startswith("requests_total")}
    statuses = Counter((kind, status) for kind, (status, _) in zip(kinds, outcomes, strict=True))
    failures = sum(n for (_, status), n in statuses.items() if status and status >= 500)
    size, good = len(memory) // 5, kinds.count("good")
    fifths = [round(statistics.median(memory[n * size : (n + 1) * size])) for n in range(5)]
    cancelled = (after - before)['answers_total{outcome="cancelled"}']
    left = after["running"] + after["waiting"]
    results = [
        show("requests, callers", f"{args.requests}, {args.callers}"),
        tally("counted by the server", sum(counted.values()), args.requests),
        tally("good requests answered with 200", statuses["good", 200], good),
        tally("malformed requests answered with 400", statuses["malformed", 400], tenth),
        show("hang-ups that cancelled an answer", f"{cancelled:.0f} of {tenth}"),
        show("5xx replies and error events", failures, not failures),
        show("answers left in the server", f"{left:.0f}", not left),
        # The first fifth holds the warm-up: buffers for a full batch, and threads.
        show("resident MiB, the median of each fifth", fifths, fifths[4] <= 1.03 * fifths[1]),
    ]
    from emu_gen import ModelOptions, Pipeline, Request

    logging.getLogger("emu_gen").setLevel(logging.ERROR)
    with Pipeline.load(ModelOptions(model=args.model, dtype="float32")) as alone:
        equal = sum(
            pixels == alone.generate(Request(**options_for(seed))).images[0].tobytes()
            for seed, (_, pixels) in enumerate(outcomes)
            if pixels
        )
    return [*results, tally("pictures equal to the library's, run alone", equal, good)]


def tally(name: str, count: float, wanted: int) -> bool:
    return show(name, f"{count:.0f} of {wanted}", count == wanted)


def throughput(server: Server, args: argparse.Namespace) -> list[bool]:
    def rates(callers: int, count: int) -> tuple[float, float]:
        bodies = [{"prompt": PROMPTS[n % 3], "seed": n, "window": 1} for n in range(count)]
        before, began = server.metrics(), time.perf_counter()
        with ThreadPoolExecutor(callers) as pool:
            statuses = {
                status for status, _ in pool.map(lambda b: server.call(GENERATE, b), bodies)
            }
        assert statuses == {200}, statuses
        wall, spent = time.perf_counter() - began, server.metrics() - before
        return spent["tokens_total"] / spent['engine_seconds_total{phase="sample"}'], count / wall

    rates(8, 8)
    rounds = [(*rates(1, 8), *rates(8, 32)) for _ in range(args.rounds)]
    one, one_pictures, eight, eight_pictures = map(statistics.median, zip(*rounds, strict=True))
    return [
        show("tokens a second of sampling, 1 and 8 callers", f"{one:.0f}, {eight:.0f}"),
        show("pictures a second, all included", f"{one_pictures:.2f}, {eight_pictures:.2f}"),
        show("sampling with 8 callers, over 1", f"{eight / one:.2f}×", eight >= 2 * one),
    ]


def previews(server: Server, args: argparse.Namespace) -> list[bool]:
    def options(seed: int) -> dict[str, Any]:
        return {"prompt": PROMPTS[0], "size": args.size, "seed": seed, "guidance_scale": 2}

    def from_api(seed: int) -> None:
        assert server.call(GENERATE, options(seed))[0] == 200

    def from_page(seed: int) -> None:
        """What the page sends for Start, and the frames that it then reads."""
        body = options(seed) | {"task": "t2i", "previews": True}
        assert "answer.completed" in server.call(ANSWER, body)[1]

    def seconds(make: Any, seed: int) -> tuple[float, float]:
        before = server.metrics()
        make(seed)
        spent = server.metrics() - before
        engine = sum(value for name, value in spent.items() if name.startswith("engine_seconds"))
        return engine + spent["preview_seconds_total"], spent["preview_seconds_total"]

    from_page(0)
    rounds = [(*seconds(from_api, n), *seconds(from_page, n)) for n in range(args.rounds)]
    plain, _, watched, decoding = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(one[2] / one[0] for one in rounds)
    return [
        show(f"seconds for {args.size}, unwatched and watched", f"{plain:.2f}, {watched:.2f}"),
        show("of which decoding previews", f"{decoding:.2f}", decoding > 0),
        show("slowed by", f"{ratio - 1:+.1%}", ratio <= 1.1),
    ]


def main() -> int:
    parts = {"soak": soak, "throughput": throughput, "previews": previews}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=[*parts, "unfair"])
    parser.add_argument("--model", default="demo")
    parser.add_argument("--requests", type=int, default=500, help="in the soak, 10 or more")
    parser.add_argument("--callers", type=int, default=32, help="in the soak, at most 64")
    parser.add_argument("--rounds", type=int, default=9, help="of each timing; medians are shown")
    parser.add_argument("--size", default="256x256", help="of the large pictures")
    args = parser.parse_args()
    if args.requests < 10 or not 1 <= args.callers <= 64 or args.rounds < 1:
        parser.error("--requests must be 10 or more, --callers 1 to 64, and --rounds 1 or more")
    results = []
    for name in (name for name in parts if args.only in (None, name)):
        slowed = name == "previews" and args.model == "demo"
        with started(args.model, SLOWED if slowed else ()) as server:
            results += parts[name](server, args)
    if args.only in (None, "unfair"):
        results += unfair(args.model, args.size)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
