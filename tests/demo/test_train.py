from random import Random

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.checkpoint.locate import DEMO_FLASH_FOLDER, DEMO_FOLDER
from emu_gen.demo import prompts, score
from emu_gen.demo.scenes import Shape
from emu_gen.demo.train import flash, folder
from emu_gen.demo.train.__main__ import main
from emu_gen.demo.train.codes import Codes, cut
from emu_gen.demo.train.examples import OBLONGS, SQUARE, Examples, text_table
from emu_gen.demo.train.flash_examples import FlashExamples, GridBatch
from emu_gen.stream.tokenizer import Tokenizer

WEIGHTS = ("model-00001-of-00001.safetensors", "vq/model.safetensors")


@pytest.fixture(scope="module")
def codes():
    return Codes()


def test_each_known_word_is_one_id():
    tokenizer = Tokenizer(text_table())
    assert [word for word in prompts.WORDS if len(tokenizer.encode(f" {word}")) != 1] == []


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shipped", "steps"),
    [
        (DEMO_FOLDER, ["--language-steps", "2", "--encoder-steps", "1", "--decoder-steps", "1"]),
        (DEMO_FLASH_FOLDER, ["--flash", "--flash-steps", "1"]),
    ],
)
def test_the_script_is_seeded_and_writes_the_shipped_layout(tmp_path, shipped, steps):
    for name in ("one", "other"):
        main(["-o", str(tmp_path / name), *steps])

    def shapes(path):
        with safe_open(path, "pt") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118

    def files(root):
        return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())

    assert files(tmp_path / "one") == files(shipped)
    for name in files(shipped):
        one, other = tmp_path / "one" / name, tmp_path / "other" / name
        assert one.read_bytes() == other.read_bytes(), name
        if name in WEIGHTS:
            assert shapes(one) == shapes(shipped / name)
        else:
            assert one.read_bytes() == (shipped / name).read_bytes(), name


def test_a_whole_grid_under_trainings_mask_has_the_scores_of_cached_decoding(codes, tmp_path):
    vocabulary = FlashExamples(codes, Random(0)).vocabulary
    torch.manual_seed(0)
    learner = flash.FlashLearner(load_file(DEMO_FOLDER / folder.SHARD), codes, vocabulary)
    with torch.no_grad():  # The gates start at zero, and the files hold bfloat16.
        for weight in (*learner.hv_gate_mlp.parameters(), *learner.hv_gate_corner.parameters()):
            weight.copy_(torch.randn_like(weight).div(8).bfloat16())
    folder.write_flash(learner.tensors(), codes.size, tmp_path)
    with Pipeline.load(ModelOptions(model=str(tmp_path), vq="demo", device="cpu")) as pipeline:
        hot = {"temperature": 20, "top_p": 1, "guidance": 1}  # so that the codes vary
        result = pipeline.generate(Request("a circle", size="112x80", seed=0, logprobs=True, **hot))

    tokens = torch.tensor(result.tokens)
    is_code = tokens >= vocabulary.first_code
    header = result.tokens[: result.tokens.index(vocabulary.header_end) + 1]
    prefix, grid = torch.tensor([[*result.prompt_tokens, *header]]), tokens[is_code].view(1, 5, 7)
    length = torch.tensor([prefix.shape[1]])
    with torch.no_grad():
        logits = learner.logits(GridBatch(prefix, length, length, grid, grid, length > 0, {}))[0]
    trained = logits.log_softmax(-1).gather(-1, grid[..., None] - vocabulary.first_code).flatten()
    assert trained.std() > 0.5
    torch.testing.assert_close(torch.tensor(result.logprobs)[is_code], trained, rtol=0, atol=1e-3)


def test_the_script_refuses_a_file_for_a_folder_before_training(tmp_path, capsys):
    (tmp_path / "taken").touch()
    with pytest.raises(SystemExit, match="2"):
        main(["-o", str(tmp_path / "taken")])
    assert "taken" in capsys.readouterr().err
