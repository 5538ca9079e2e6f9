import pytest
import torch

from emu_gen import InputError, ModelOptions, Pipeline, Request, load_qwen3
from emu_gen.cli.main import main
from tests.adapters import save_adapter
from tests.checkpoints import DATA
from tests.engines import qwen3

IDS = torch.arange(0, 900, 37)[None]


@torch.no_grad()
def test_it_gives_the_log_probabilities_that_the_engine_samples_from():
    options = ModelOptions(model="demo", device="cpu")
    with Pipeline.load(options) as pipeline:
        result = pipeline.generate(Request("a red circle", seed=1, temperature=3, logprobs=True))
    model = load_qwen3(options)
    first_code, tokens = model.config.first_code, torch.tensor(result.tokens)
    ids = torch.tensor([result.prompt_tokens + result.tokens[:-1]])
    is_code = tokens >= first_code
    scores = model(ids).logits[0, -len(tokens) :, first_code:][is_code].log_softmax(1)
    ours = scores.gather(1, tokens[is_code, None] - first_code)[:, 0]
    assert len(ours) == 64 and ours.min() < -1
    torch.testing.assert_close(ours, torch.tensor(result.logprobs)[is_code], atol=1e-3, rtol=0)


@torch.no_grad()
def test_released_converted_and_saved_weights_give_the_same_logits(tiny, tmp_path):
    assert main(["convert", "--model", str(tiny), "--quantize", "none", "-o", str(tmp_path)]) == 0
    for folder in (tiny, tmp_path):
        model = load_qwen3(ModelOptions(model=folder, device="cpu"))
        torch.testing.assert_close(model(IDS).logits, qwen3(tiny)(IDS).logits)
    model.save_pretrained(tmp_path / "saved")  # Its q, k and v are views of one tensor.
    torch.testing.assert_close(qwen3(tmp_path / "saved")(IDS).logits, model(IDS).logits)


@torch.no_grad()
def test_an_adapter_is_merged_in_and_the_precision_is_kept(tiny, tmp_path):
    expected = save_adapter(tiny, tmp_path)(IDS).logits
    model = load_qwen3(ModelOptions(model=tiny, device="cpu", lora=tmp_path))
    torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=1e-4)
    model = load_qwen3(ModelOptions(model=tiny, device="cpu", dtype="bfloat16"))
    assert {one.dtype for one in model.parameters()} == {torch.bfloat16}


def test_what_qwen3_cannot_be_is_refused(tiny):
    converted = {"model": DATA / "converted-v1" / "int8", "vq": tiny, "tokenizer": tiny}
    for options, message in (
        ({"model": "demo-flash"}, "decodes along diagonals"),
        ({"model": "demo", "quantize": "int4"}, "quantize: Qwen3 gets the whole"),
        ({"model": "demo", "tensor_parallel": 2}, "tensor_parallel: Qwen3 gets the whole"),
        (converted, "is stored as int8"),
    ):
        with pytest.raises(InputError, match=message):
            load_qwen3(ModelOptions(**options))
