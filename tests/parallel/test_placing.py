"""Which numbers of ranks work, which card each takes, and what the docs project."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from emu_gen import ModelOptions
from emu_gen.engine.cost import pass_cost
from emu_gen.engine.methods.window import AutoWindow
from emu_gen.errors import OptionError
from emu_gen.model.config import EMU35
from emu_gen.model.parallel import check_ranks, possible_ranks, shard_config
from emu_gen.model.placement import Placement, place
from emu_gen.parallel import projection
from emu_gen.parallel.traffic import exchange_cost
from tests.cli.commands import refuses
from tests.systems import needs_ranks


@pytest.fixture
def cards(monkeypatch):
    def pretend(count, capability=(8, 9), name="a card"):
        answers = {
            "is_available": True,
            "device_count": count,
            "current_device": 0,
            "get_device_capability": capability,
            "get_device_name": name,
        }
        for function, answer in answers.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)

    return pretend


@pytest.fixture
def torchrun(monkeypatch):
    def pretend(rank, size, local_rank, local_size):
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")
        for name, value in zip(names, (rank, size, local_rank, local_size, "x"), strict=True):
            monkeypatch.setenv(name, str(value))

    return pretend


@pytest.mark.parametrize("scheme", [None, "fp8", "int8", "int4"])
def test_the_real_model_splits_over_2_4_or_8(scheme):
    assert possible_ranks(EMU35, scheme) == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("demo", "3 does not divide the model's 2 key/value heads. Use 1 or 2."),
        ("BAAI/Emu3.5", "3 does not divide the model's 8 key/value heads. Use 1, 2, 4 or 8."),
    ],
)
@needs_ranks
def test_a_number_that_does_not_divide_starts_nothing(
    capsys, monkeypatch, tmp_path, model, message
):
    monkeypatch.delattr("emu_gen.parallel.launch.start_peer")
    monkeypatch.delattr("emu_gen.pipeline.sizing.inspect" if "/" in model else "os.killpg")
    flags = ["--model", model, "--device", "cpu", "--tensor-parallel", 3, "-o", tmp_path / "a.png"]
    assert refuses(capsys, "generate", "a", *flags) == f"emu-gen: --tensor-parallel: {message}\n"


def test_the_values_offered_suit_the_scheme_and_the_cards():
    with pytest.raises(OptionError, match=r"Use 1, 2 or 4\.$"):
        check_ranks(EMU35, 3, cards=6)
    narrow = replace(EMU35, feed_forward=128)
    check_ranks(narrow, 8)
    with pytest.raises(OptionError, match=r"5120×16, which int8 cannot store. Use 1, 2 or 4\.$"):
        check_ranks(narrow, 8, "int8")


@needs_ranks
def test_ranks_take_the_cards_from_the_named_one_on(cards):
    cards(4)
    assert place(ModelOptions(device="cuda:2", tensor_parallel=2)).device.index == 2
    with pytest.raises(OptionError, match=r"from cuda:1 on, and 4 are visible. Use 1 or 2\.$"):
        place(ModelOptions(device="cuda:1", tensor_parallel=4))
    with pytest.raises(OptionError, match=r"Use 1, 2 or 4\.$"):
        place(ModelOptions(tensor_parallel=8))


@needs_ranks
def test_under_torchrun_each_process_takes_its_own_card(cards, torchrun):
    cards(4)
    torchrun(6, 8, 2, 4)
    assert [place(ModelOptions(tensor_parallel=n)).device.index for n in (None, 2, 8)] == [2] * 3
    assert place(ModelOptions(device="cuda:0")).device.index == 0
    with pytest.raises(OptionError, match="8 processes, which do not make groups of 3"):
        place(ModelOptions(tensor_parallel=3))
    cards(2)
    with pytest.raises(OptionError, match="Lower --nproc-per-node"):
        place(ModelOptions(tensor_parallel=2))


def test_a_slow_link_narrows_the_window(cards):
    placement = Placement(torch.device("cuda", 0), torch.bfloat16, ranks=8)
    share, chosen = shard_config(EMU35, 8), []
    for name in ("H100 80GB HBM3", "H100 PCIe"):
        cards(8, (9, 0), name)
        chosen.append(AutoWindow(exchange_cost(share, placement), 4096).choose(1))
    assert AutoWindow(pass_cost(share, placement), 4096).choose(1) >= chosen[0] > chosen[1] > 1


def test_the_docs_hold_the_tables_that_the_code_gives():
    docs = Path(__file__).parents[2] / "docs"
    one_card = projection.one_card(), projection.with_lags()
    for table in (*one_card, *projection.tables(), *projection.assumptions()):
        assert table in (docs / "performance.md").read_text(encoding="utf-8")
