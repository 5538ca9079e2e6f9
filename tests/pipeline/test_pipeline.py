import pytest
import torch
from PIL import Image

from emu_gen import EmuError, InputError, ModelOptions, Pipeline, Request
from emu_gen.engine.work import Samples
from emu_gen.errors import DecodeError, OutOfMemoryError
from emu_gen.pipeline import Done, Failed, Passage, Picture, Rows, Text
from emu_gen.stream.parser import parse

SMALL = {"size": "48x32", "seed": 1, "max_text_tokens": 0}


@pytest.fixture(scope="module")
def pipeline(tiny):
    return Pipeline.load(ModelOptions(model=tiny, device="cpu", batch_size=3))


def script(pipeline, monkeypatch, tokens):
    """Makes the model write these text tokens."""
    left, run = iter(tokens), pipeline.engine.runner.run

    def scripted(works):
        samples = run(works)
        is_text = works[0].draw and works[0].draw.allowed.span.start == 0
        return [Samples([next(left)], [])] if is_text else samples

    monkeypatch.setattr(pipeline.engine.runner, "run", scripted)


def test_a_result_holds_the_picture_and_the_resolved_request(pipeline):
    result = pipeline.generate(Request("a fox", size="48x32", max_text_tokens=0))
    assert [image.size for image in result.images] == [(48, 32)]
    assert (result.request.guidance, result.request.top_k, result.ended) == (5, 5120, "complete")
    again = pipeline.generate(result.request)
    assert again.images[0].tobytes() == result.images[0].tobytes()


def test_more_requests_than_a_batch_come_back_in_order(pipeline):
    requests = [Request(f"p{n}", **SMALL | {"size": (16 * (7 - n), 16)}) for n in range(7)]
    together = pipeline.generate_all(requests)
    assert [one.tokens for one in together] == [pipeline.generate(r).tokens for r in requests]


def test_rows_arrive_in_order_and_can_be_previewed(pipeline):
    seen = []
    for event in pipeline.stream(Request("a fox", **SMALL | {"size": "32x48"}, window=1)):
        preview = pipeline.preview(0)
        seen.append((type(event), getattr(event, "rows", None), preview and preview.size))
    rows = [(Rows, 0, None), (Rows, 1, (32, 16)), (Rows, 2, (32, 32)), (Rows, 3, None)]
    assert seen == [*rows, (Picture, None, None), (Done, None, None)]


def test_text_streams_in_whole_characters_and_reasoning_stays_apart(pipeline, monkeypatch):
    v, encode = pipeline.checkpoint.vocabulary, pipeline.checkpoint.tokenizer.encode
    thought = [v.global_cot_start, *encode("é"), v.global_cot_end]
    script(pipeline, monkeypatch, [*thought, *encode("狐🦊"), v.image_start, v.answer_end])
    events = list(pipeline.stream(Request("go", task="story", size="16x16")))
    texts = [(event.kind, event.text) for event in events if isinstance(event, Text)]
    assert texts == [("global_cot", "é"), ("text", "狐"), ("text", "🦊")]
    kinds = [type(event) for event in events if not isinstance(event, Text | Rows)]
    assert kinds == [Passage, Passage, Picture, Done]
    assert (events[-1].result.text, events[-1].result.ended) == (["狐🦊"], "complete")


def test_ask_gives_text_only(pipeline):
    result = pipeline.generate(Request("why?", task="ask", max_text_tokens=30, seed=1))
    assert result.images == [] and result.segments
    assert pipeline.generate(Request("why?", task="ask", max_text_tokens=0)).tokens == []


def count_encodes(pipeline, monkeypatch):
    calls, encode = [], pipeline.codec.network.encode
    monkeypatch.setattr(pipeline.codec.network, "encode", lambda x: calls.append(x) or encode(x))
    return calls


def test_a_reference_is_encoded_once(pipeline, monkeypatch):
    calls, picture = count_encodes(pipeline, monkeypatch), Image.effect_noise((50, 50), 40)
    request = Request("edit", images=[picture], area=1024, **SMALL)
    pipeline.generate_all(request.variant(n) for n in range(4))
    assert len(calls) == 1


def test_a_chain_of_edits_keeps_its_codes_until_the_picture_is_altered(pipeline, monkeypatch):
    first = pipeline.generate(Request("a fox", **SMALL))
    calls, picture = count_encodes(pipeline, monkeypatch), first.images[0]
    second = pipeline.generate(
        Request("edit", images=[picture], max_text_tokens=0, embed_references=True)
    )
    assert second.settings[0].references[0].codes == first.segments[-1].codes
    assert (second.images[0].size, calls) == ((48, 32), [])

    resized = pipeline.generate(Request("edit", images=[picture], area=96 * 64, max_text_tokens=0))
    assert (resized.images[0].size, len(calls)) == ((96, 64), 1)
    picture.putpixel((0, 0), tuple(255 - level for level in picture.getpixel((0, 0))))
    pipeline.generate(Request("edit", images=[picture], area=48 * 32, max_text_tokens=0))
    assert len(calls) == 2


def test_closing_a_stream_frees_the_engine(pipeline):
    events = pipeline.stream([Request("a", **SMALL, window=1)] * 5)
    next(events)
    with pytest.raises(EmuError, match="busy"):
        pipeline.generate(Request("a", **SMALL))
    events.close()
    assert (pipeline.active, pipeline.engine.busy) == (0, False)


def test_a_failed_decode_keeps_the_tokens_and_spares_the_others(pipeline, monkeypatch):
    decode = pipeline.codec.network.decode

    def fails_when_wide(codes):
        if codes.shape[2] > 1:
            raise RuntimeError("cuDNN error")
        return decode(codes)

    monkeypatch.setattr(pipeline.codec.network, "decode", fails_when_wide)
    requests = [Request("a", **SMALL), Request("a", **SMALL | {"size": "16x160"})]
    ends = {e.key: e for e in pipeline.stream(requests) if isinstance(e, Done | Failed)}
    assert isinstance(ends[0].error, DecodeError) and isinstance(ends[1], Done)
    assert parse(ends[0].error.tokens, pipeline.checkpoint.vocabulary)[0].grid == (2, 3)


def test_running_out_of_memory_while_loading_gives_advice(tiny, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("emu_gen.model.linear.make_linear", full)
    with pytest.raises(OutOfMemoryError, match=r"while loading.*quantize="):
        Pipeline.load(tiny)


def test_a_bad_request_is_refused_before_the_weights_are_read(tiny, monkeypatch):
    monkeypatch.setattr("emu_gen.model.linear.make_linear", lambda *_, **__: pytest.fail("loaded"))
    with pytest.raises(InputError, match="32,768 positions"):
        Pipeline.load(tiny, [Request("a", **SMALL), Request("a", size="4096x4096")])


def test_requests_that_run_together_log_a_note_once_and_each_keep_it(pipeline, caplog):
    results = pipeline.generate_all([Request("a", **SMALL | {"size": "50x32"})] * 4)
    assert [len(result.notes) for result in results] == [1] * 4
    assert caplog.text.count("is rounded") <= 2  # the fourth starts after the others have ended
