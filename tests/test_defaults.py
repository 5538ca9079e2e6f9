import pytest

from emu_gen.defaults import with_defaults

SERVER = {"size": (64, 32), "guidance": 2, "max_images": 3, "keep_size": True}
MODEL = {"aspect": 1.0, "area": 4096, "guidance": 5, "top_k": 9}


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ({}, {"size": (64, 32), "guidance": 2}),
        ({"aspect": 2.0, "guidance": 1}, {}),
        ({"area": 100}, {"aspect": 1.0, "guidance": 2}),
        ({"images": ["a.png"]}, {"guidance": 2, "keep_size": True}),
        ({"task": "story"}, {"size": (64, 32), "guidance": 2, "max_images": 3}),
        ({"task": " Ask"}, {}),
    ],
)
def test_each_default_applies_only_where_it_suits_the_task(given, added):
    assert with_defaults(given, SERVER, MODEL) == {"area": 4096, "top_k": 9} | added | given


def test_a_batchs_flags_set_the_shape_of_its_edits_too():
    row = {"image": ["a.png"], "seed": None}
    filled = with_defaults(row, {"size": (64, 32)}, shape_edits=True)
    assert filled == {"image": ["a.png"], "size": (64, 32)}
