import pytest

from emu_gen import EmuError, InputError, Request
from emu_gen.errors import naming_flags


@pytest.mark.parametrize(
    ("written", "in_python"),
    [
        ("Use --kv-cache int8 or --offload.", 'Use kv_cache="int8" or offload=True.'),
        (
            "Try --tensor-parallel 2 (or a smaller --size)",
            "Try tensor_parallel=2 (or a smaller size)",
        ),
        ("The model's own is --tokenizer. It's lost.", "The model's own is tokenizer. It's lost."),
        ("Lower --nproc-per-node, or see `emu-gen check --quantize int4`.", None),
        ("not 'a --seed 3', in my--size.png or --model/a", None),
    ],
)
def test_a_message_names_options_as_its_reader_writes_them(written, in_python):
    error = EmuError(written)
    assert str(error) == (in_python or written)
    with naming_flags():
        assert str(error) == written


def test_a_bad_option_is_named_without_dashes_in_python():
    with pytest.raises(InputError, match=r"^top_k: must be") as caught:
        Request("a", top_k=0)
    with naming_flags():
        assert str(caught.value).startswith("--top-k: must be")
