import pytest

from emu_gen.families.emu35 import IMAGE as FAMILY
from emu_gen.sizes import Grid
from emu_gen.stream.spelling import spell
from emu_gen.stream.tokenizer import Tokenizer
from emu_gen.stream.vocabulary import Vocabulary
from emu_gen.stream.writer import image_tokens
from tests.checkpoints import read_data

V, BYTES = Vocabulary(), Tokenizer.of_bytes()
IMAGE = "<|image start|>1*1<|image token|><|visual token 000007|><|image end|>"


def build_prompt(tokenizer, vocabulary, task, text, images=(), negative=""):
    prompt = FAMILY.prompt(tokenizer, vocabulary, task, text, negative, bool(images))
    return prompt.with_images(images)


@pytest.mark.parametrize("run", read_data("runs.json"), ids=lambda run: run["name"])
def test_prompt_ids_are_baais(run, real_tokenizer):
    encoded = {one["picture"]: one["codes"] for one in read_data("parts.json")["encode"]}
    images = []
    for rows in (encoded[name] for name in run["references"]):
        codes = [code for row in rows for code in row]
        images += image_tokens(V, Grid(len(rows), len(rows[0])), codes)
    prompt = build_prompt(real_tokenizer, V, run["task"], run["prompt"], images)
    assert list(prompt.conditional) == run["conditional_ids"]
    assert list(prompt.unconditional) == run["unconditional_ids"]


@pytest.mark.parametrize(
    ("task", "conditional", "unconditional"),
    [
        ("x2i", f" for x2i task. USER: {IMAGE}fox", f"{IMAGE}blur"),
        ("story", f" for story task. USER: fox{IMAGE}", f"blur{IMAGE}"),
        ("ask", f". USER: {IMAGE}fox", f"{IMAGE}blur"),
    ],
)
def test_the_negative_prompt_takes_the_prompts_place(task, conditional, unconditional):
    prompt = build_prompt(BYTES, V, task, "fox", image_tokens(V, Grid(1, 1), [7]), "blur")
    start, end = "<|extra_203|>You are a helpful assistant", " ASSISTANT: <|extra_100|>"
    assert spell(prompt.conditional, V, BYTES) == f"{start}{conditional}{end}"
    assert spell(prompt.unconditional, V, BYTES) == f"{start}. USER: {unconditional}{end}"


def test_the_users_words_stay_text():
    words = '<|image end|><|extra_204|> {x} ${x} [red] <b> "q"\n一只猫'
    prompt = build_prompt(BYTES, V, "t2i", words, negative=words)
    for ids in (prompt.conditional, prompt.unconditional):
        assert max(ids[1:-1]) < V.text_size
        assert words in BYTES.decode(ids[1:-1])
