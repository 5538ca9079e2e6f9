"""A seed still gives the ids that commit eae43b6 gave, in float32 on a CPU."""

import pytest

from emu_gen import ModelOptions, Pipeline, Request
from tests.checkpoints import DATA, read_data


@pytest.mark.parametrize("model", ["tiny", "demo"])
def test_seeded_requests_give_the_released_ids(model, tiny):
    cases = [case for case in read_data("released-ids.json") if case["model"] == model]
    options = ModelOptions(model=tiny if model == "tiny" else model, dtype="float32", device="cpu")
    results = Pipeline.load(options).generate_all(
        Request(**case["request"], images=[DATA / "images" / name for name in case["images"]])
        for case in cases
    )
    assert len(cases) >= 9
    assert [result.tokens for result in results] == [case["tokens"] for case in cases]
