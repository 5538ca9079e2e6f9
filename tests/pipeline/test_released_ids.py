"""A seed still gives the ids that released commits gave, in float32 on a CPU."""

import pytest

from emu_gen import ModelOptions, Pipeline, Request
from tests.checkpoints import DATA, read_data


@pytest.mark.parametrize("model", ["tiny", "demo"])
def test_seeded_requests_give_the_released_ids(model, tiny):
    """Commit eae43b6 made them."""
    cases = [case for case in read_data("released-ids.json") if case["model"] == model]
    options = ModelOptions(model=tiny if model == "tiny" else model, dtype="float32", device="cpu")
    results = Pipeline.load(options).generate_all(
        Request(**case["request"], images=[DATA / "images" / name for name in case["images"]])
        for case in cases
    )
    assert len(cases) >= 9
    assert [result.tokens for result in results] == [case["tokens"] for case in cases]


@pytest.mark.parametrize(
    ("model", "lora"),
    [
        *[(model, None) for model in ("tiny", "tiny_flash", "demo", "demo-flash")],
        ("demo", "adapter-v1"),
        ("demo", "adapter-v1:0.5"),
    ],
)
def test_masks_diagonals_and_adapters_give_the_ids_of_0_1_0(model, lora, request):
    """Commit 7adcd16 made the ids, and its `train` made the adapter."""
    cases = read_data("released-ids-0.1.0.json")
    cases = [case for case in cases if (case["model"], case.get("lora")) == (model, lora)]
    folder = request.getfixturevalue(model) if model.startswith("tiny") else model
    options = ModelOptions(
        model=folder, lora=lora and f"{DATA / lora}", dtype="float32", device="cpu"
    )
    results = Pipeline.load(options).generate_all(
        Request(
            **case["request"],
            images=[DATA / "images" / name for name in case["images"]],
            mask=DATA / "images" / case["mask"] if "mask" in case else None,
        )
        for case in cases
    )
    assert len(cases) >= 2
    assert [result.tokens for result in results] == [case["tokens"] for case in cases]
