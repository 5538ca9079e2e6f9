from random import Random

import pytest
from safetensors import safe_open

from emu_gen.checkpoint.locate import DEMO_FOLDER
from emu_gen.demo import prompts, score
from emu_gen.demo.scenes import Shape
from emu_gen.demo.train.__main__ import main
from emu_gen.demo.train.codes import Codes, cut
from emu_gen.demo.train.examples import OBLONGS, SQUARE, Examples, text_table
from emu_gen.stream.tokenizer import Tokenizer

WEIGHTS = ("model-00001-of-00001.safetensors", "vq/model.safetensors")


@pytest.fixture(scope="module")
def codes():
    return Codes()


def test_each_known_word_is_one_id():
    tokenizer = Tokenizer(text_table())
    assert [word for word in prompts.WORDS if len(tokenizer.encode(f" {word}")) != 1] == []


def test_a_shape_on_the_lattice_has_codes_of_its_own_patches(codes):
    shape = Shape("blue", "triangle", 24, 56, 48, 48)
    grid = codes.encode((shape,), SQUARE).ravel()
    drawn = codes.patches[codes.patch_of[grid - 1]] * (grid > 0)[:, None]
    assert abs(drawn - cut(shape, SQUARE)).sum(1).max() < 3
    assert set(codes.colour_of[grid[grid > 0] - 1]) == {2}


def test_no_scored_prompt_is_trained_on(codes):
    trials = score.drawing_trials(200) + score.editing_trials(20)
    scored = {trial.request.prompt for trial in trials}
    examples = Examples(codes, Random(0))
    assert not scored & {str(prompt) for prompt in (*examples.pairs, *examples.edits)}
    for make in (examples.drawing, examples.edit, examples.question, examples.story):
        for size in (SQUARE, *OBLONGS) * 6:
            one = make(size)
            ids = [i for i in (*one.prompt, *one.answer) if i < examples.vocabulary.text_size]
            text = examples.tokenizer.decode(ids)
            assert not [prompt for prompt in scored if prompt in text]


def test_the_script_is_seeded_and_writes_the_shipped_layout(tmp_path):
    steps = ["--language-steps", "2", "--encoder-steps", "1", "--decoder-steps", "1"]
    for name in ("one", "other"):
        main(["-o", str(tmp_path / name), *steps])

    def shapes(path):
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118

    names = [
        str(path.relative_to(DEMO_FOLDER)) for path in DEMO_FOLDER.rglob("*") if path.is_file()
    ]
    for name in names:
        one, other = tmp_path / "one" / name, tmp_path / "other" / name
        assert one.read_bytes() == other.read_bytes(), name
        if name in WEIGHTS:
            assert shapes(one) == shapes(DEMO_FOLDER / name)
        else:
            assert one.read_bytes() == (DEMO_FOLDER / name).read_bytes(), name
    assert set(WEIGHTS) < set(names)


def test_the_script_refuses_a_file_for_a_folder_before_training(tmp_path, capsys):
    (tmp_path / "taken").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["-o", str(tmp_path / "taken")])
    assert "taken" in capsys.readouterr().err
