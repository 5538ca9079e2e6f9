import json
import shutil

import pytest
from PIL import Image

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.checkpoint.preflight import inspect
from emu_gen.cli.main import main
from emu_gen.media.metadata import save_picture
from emu_gen.media.story import StoryFolder
from emu_gen.media.story_file import write_story
from emu_gen.model.placement import place
from emu_gen.stream.parser import TextSegment, parse
from emu_gen.training.data import DataSource, find_examples
from emu_gen.training.dataset import Dataset
from emu_gen.training.processes import Processes
from tests.cli.commands import refuses
from tests.training.runs import command
from vq_decoder.codec import Codec


def found(path, **options):
    examples, faults = find_examples(DataSource(path, **options))
    assert faults == []
    return [(e.task, e.prompt, [one.path.name for one in e.pictures]) for e in examples]


def encoded(path, model, area=48 * 48):
    options = ModelOptions(model=model, device="cpu")
    dataset = Dataset(inspect(options), find_examples(DataSource(path))[0], area, Processes())
    return dataset.encode(place(options))


def test_captions_as_people_save_them(tmp_path, caplog):
    files = {
        "a.PNG": b"",
        "a.txt": "\ufeffa {red} <|image end|> 狐\r\n".encode(),
        "b.jpg": b"",
        "b.caption": "café".encode("utf-16"),
        "sub/c.v2.webp": b"",
        "sub/c.v2.webp.txt": b"two\r\nlines",
        "sub/._c.v2.webp": b"",
        "sub/d.png": b"",
        "test/e.png": b"",
        "LICENSE.txt": b"",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert found(tmp_path, prompt="mine") == [
        ("t2i", "a {red} <|image end|> 狐", ["a.PNG"]),
        ("t2i", "café", ["b.jpg"]),
        ("t2i", "two\nlines", ["c.v2.webp"]),
        ("t2i", "mine", ["d.png"]),
    ]
    assert "no example uses LICENSE.txt." in caplog.text and "test is left out" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        (
            "jsonl",
            '{"file_name":"1.png","text":"a, b"}\n'
            '{"file_name":"2.png","text":"c","reference":["1.png"]}',
            {},
        ),
        ("csv", 'file_name,text,reference\n1.png,"a, b",\n2.png,c,1.png\n', {}),
        (
            "csv",
            "Mine\nFile Name;Caption;input_image_file_name\r\n1.png;a, b\r\n\r\nsub\\2.png;c;1.png",
            {},
        ),
        (
            "csv",
            'after,what,image\n1.png,"a, b"\n2.png,c,1.png',
            {"file_name": "after", "text": "what", "reference": "image"},
        ),
    ],
)
def test_metadata_tables(tmp_path, name, text, columns):
    (table := tmp_path / f"metadata.{name}").write_text(text)
    expected = [("t2i", "a, b", ["1.png"]), ("x2i", "c", ["1.png", "2.png"])]
    assert found(tmp_path, columns=columns) == found(table, columns=columns) == expected


def test_a_table_of_one_row_and_a_column_that_is_not_understood(tmp_path, caplog):
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "1.png", "text": "a", "old": "0.png"}')
    assert found(tmp_path) == [("t2i", "a", ["1.png"])]
    assert "old are not used" in caplog.text and "--column reference=" in caplog.text


def test_all_faults_come_together_before_anything_is_written(pictures, tiny, tmp_path, capsys):
    (pictures / "0.txt").unlink()
    (pictures / "1.png").write_bytes((pictures / "1.png").read_bytes()[:200])
    (pictures / "2.caption").write_text("another")
    (pictures / "3.txt").write_text("long " * 9000)
    (pictures / "tale.pb").write_bytes(b"\xff\xff")
    (pictures / "edits").mkdir()
    rows = [{"file_name": "gone.png", "text": "a"}, {"file_name": "../4.png"}, ["a"]]
    rows.append({"file_name": "../4.png", "text": "a", "references": ["../5.png"] * 4})
    (pictures / "edits" / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main(command(pictures, tiny, tmp_path / "out")) == 2
    message = capsys.readouterr().err
    causes = ["0.png has no caption", "1.png", "2.png has two captions", "3.png: it has 45,"]
    causes += ["tale.pb is cut off", "gone.png: no such file", "line 2: the row has no text"]
    causes += ["line 3: a row must be like", "line 4: it has 4 references", "has 9 faults"]
    assert [cause for cause in causes if cause not in message] == []
    assert not (tmp_path / "out").exists()


def test_folders_with_nothing_to_train_on(tmp_path, tiny, capsys):
    (tmp_path / "empty").mkdir()
    for name, cause in (("empty", "has no examples"), ("gone", "no such folder")):
        assert cause in refuses(capsys, *command(tmp_path / name, tiny, tmp_path / "out"))


def test_pictures_keep_their_shape_and_are_encoded_once(pictures, tiny, monkeypatch):
    first, vocabulary = encoded(pictures, tiny), inspect(ModelOptions(model=tiny)).vocabulary
    grids = [parse(one.conditional.answer.tolist(), vocabulary)[0].grid for one in first]
    assert grids == [(3, 3), (2, 4), (4, 2)] * 2
    assert len(encoded(pictures, tiny, 64 * 64)[0].conditional.answer) > len(first[0][0].answer)
    monkeypatch.delattr(Codec, "encode")
    again = encoded(shutil.copytree(pictures, pictures.with_name("moved")), tiny)
    assert [one[0].ids.tolist() for one in again] == [one[0].ids.tolist() for one in first]


def test_an_example_is_the_sequence_that_sampling_went_through(pictures, tiny, tmp_path):
    request = Request("make it red", images=[pictures / "1.png"], area=48 * 48, max_text_tokens=0)
    with Pipeline.load(ModelOptions(model=tiny, device="cpu")) as pipeline:
        result = pipeline.generate(request)
        prompt = pipeline.plan(request).spec(result.settings[0].references).prompt
        ending = (
            pipeline.checkpoint.vocabulary.answer_end,
            pipeline.checkpoint.vocabulary.sequence_end,
        )
    save_picture(result.images[0], tmp_path / "made.png", result.settings[0])
    row = {"file_name": "made.png", "text": "make it red", "reference": "pictures/1.png"}
    (tmp_path / "metadata.jsonl").write_text(json.dumps(row))
    [example] = encoded(tmp_path / "metadata.jsonl", tiny)
    for sequence, start in zip(example, (prompt.conditional, prompt.unconditional), strict=True):
        assert sequence.ids.tolist() == [*start, *result.tokens, *ending]
        assert sequence.answer_start == len(start)


def test_a_story_folder_and_a_story_file_give_the_same_example(pictures, tiny, tmp_path):
    first, second, reference = (Image.open(pictures / f"{index}.png") for index in range(3))
    parts = [TextSegment("global_cot", (), "Plan."), TextSegment("text", (), "One."), first]
    parts += [TextSegment("text", (), "Two."), TextSegment("image_cot", (), "Hmm."), second]
    write_story(tmp_path / "tales" / "a.pb", "a tale", [reference], parts)
    for name, ended in (("b", "complete"), ("c", "interrupted")):
        folder = StoryFolder(tmp_path / "tales" / name, "a tale", [reference])
        for part in parts:
            is_text = isinstance(part, TextSegment)
            folder.add_text(part.kind, part.text) if is_text else folder.add_picture(part)
        folder.finish(ended)
    from_file, from_folder, stopped = encoded(tmp_path / "tales", tiny)
    ids = from_file.conditional.ids.tolist()
    assert (from_folder.conditional.ids.tolist(), stopped.conditional.ids.tolist()) == (
        ids,
        ids[:-2],
    )
    vocabulary = inspect(ModelOptions(model=tiny)).vocabulary
    kinds = [[s.kind for s in parse(one.answer.tolist(), vocabulary)] for one in from_file]
    assert kinds == [["global_cot", "text", "image", "text", "image_cot", "image"], ["image"] * 2]
