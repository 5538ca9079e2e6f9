import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from emu_gen import ModelOptions, Pipeline, Request
from emu_gen.checkpoint.preflight import inspect
from emu_gen.cli.main import main
from emu_gen.cli.train import _columns
from emu_gen.media.metadata import save_picture
from emu_gen.media.story import StoryFolder
from emu_gen.media.story_file import write_story
from emu_gen.model.placement import place
from emu_gen.stream.parser import ImageSegment, TextSegment, parse
from emu_gen.training.batches import batch_for_step
from emu_gen.training.data import find_examples
from emu_gen.training.dataset import Dataset
from emu_gen.training.examples import DataSource
from emu_gen.training.processes import Processes
from tests.cli.commands import refuses
from tests.training.runs import command
from vq_decoder.codec import Codec


def found(path, **options):
    examples, faults = find_examples(DataSource(path, **options))
    assert faults == []
    return [(e.task, e.prompt, [one.path.name for one in e.pictures]) for e in examples]


def fault(path, **options):
    [only] = set(find_examples(DataSource(path, **options))[1])
    return only


def write(folder, *pictures, **texts):
    """Empty files, which serve as pictures until one is opened, and captions by their stems."""
    contents = dict.fromkeys(pictures, b"") | {f"{k}.txt": v for k, v in texts.items()}
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def encoded(path, model, area=48 * 48, vq=None, **reading):
    options = ModelOptions(model=model, device="cpu", vq=vq)
    examples, _ = find_examples(DataSource(path, **reading))
    dataset = Dataset(inspect(options), examples, area, Processes())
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
    assert found(tmp_path, prompt="mine", caption_lines="join") == [
        ("t2i", "a {red} <|image end|> 狐", ["a.PNG"]),
        ("t2i", "café", ["b.jpg"]),
        ("t2i", "two\nlines", ["c.v2.webp"]),
        ("t2i", "mine", ["d.png"]),
    ]
    assert "no example uses LICENSE.txt." in caplog.text and "are left out: test." in caplog.text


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
            {"file_name": ["after"], "text": ["what"], "reference": ["image"]},
        ),
    ],
)
def test_metadata_tables(tmp_path, name, text, columns):
    (table := tmp_path / f"metadata.{name}").write_text(text)
    write(tmp_path, "sub/2.png")
    expected = [("t2i", "a, b", ["1.png"]), ("x2i", "c", ["1.png", "2.png"])]
    assert found(tmp_path, columns=columns) == found(table, columns=columns) == expected


def test_a_table_of_one_row_and_a_column_that_is_not_understood(tmp_path, caplog):
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "1.png", "text": "a", "stars": 5}')
    assert found(tmp_path) == [("t2i", "a", ["1.png"])]
    assert "stars are not used" in caplog.text


@pytest.mark.parametrize("before", ["control", "source", "Input", "before", "control_images"])
@pytest.mark.parametrize("after", ["target", "outputs", "AFTER"])
def test_pairs_in_two_folders_are_edits(tmp_path, before, after):
    names = f"{before}/a.jpg", f"{after}/a.png", f"{before}/x/a.webp", f"{after}/x/a.png"
    names += f"{before}/b.jpg", f"{after}/b.png", "c.png"
    write(tmp_path / "set", *names, **{f"{after}/a": "night", f"{before}/b": "snow"})
    assert found(tmp_path, prompt="any") == [
        ("t2i", "any", ["c.png"]),
        ("x2i", "night", ["a.jpg", "a.png"]),
        ("x2i", "snow", ["b.jpg", "b.png"]),
        ("x2i", "any", ["a.webp", "a.png"]),
    ]


def test_numbered_folders_give_several_references(tmp_path, monkeypatch):
    write(tmp_path, "control_2/a.gif", "control_1/a.jpg", "target/a.png", "masks/a.png")
    monkeypatch.chdir(tmp_path)
    assert found(Path(), prompt="mix") == [("x2i", "mix", ["a.jpg", "a.gif", "a.png"])]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("before/a.png after/a.png before/b.png", "b.png is a reference, and no target"),
        ("before/a.png after/a.png after/b.png", "b.png is the target of an edit, and no ref"),
        ("before/a.png source/a.png after/a.png", "references in no known order"),
        ("before/a.png after/a.png after/a.jpg", "targets of one name"),
        ("control/a.png images/a.png", "a.png may be the reference"),
        ("control/a.png a.png", "a.png may be the reference"),
        ("a_before.png a_after.png", "a_before.png may be the reference"),
        ("1_start.jpg 1_end.jpg", "1_start.jpg may be the reference"),
        ("a-condlabel.png a.png", "a-condlabel.png may be the reference"),
    ],
)
def test_no_reference_is_trained_on_as_an_answer(tmp_path, names, cause):
    write(tmp_path, *names.split())
    assert cause in fault(tmp_path, prompt="night")


@pytest.mark.parametrize(
    "names",
    ["input/a.png input/b.png", "cats/source/1.png dogs/source/1.png", "masks/1.png gold_mask.png"],
)
def test_such_a_name_alone_makes_no_reference_or_mask(tmp_path, names):
    write(tmp_path, *names.split())
    assert [task for task, _, _ in found(tmp_path, prompt="any")] == ["t2i", "t2i"]


@pytest.mark.parametrize("prompt", [None, "any"])
@pytest.mark.parametrize("mask", ["{}-masklabel", "{}_mask", "{}.Mask", "mask_{}", "masks/{}"])
def test_masks_are_left_out_with_a_note(tmp_path, caplog, mask, prompt):
    masks = [f"{mask.format(stem)}.png" for stem in ("a", "deleted")]
    write(tmp_path, "a.jpg", "a-mask.png", *masks, **{"a": "a man", "a-mask": "a masked man"})
    kept = [pictures for _, _, pictures in found(tmp_path, prompt=prompt)]
    assert kept == [["a.jpg"], ["a-mask.png"]]
    [note] = caplog.messages
    assert "masks are left out" in note and masks[0] in note


@pytest.mark.parametrize(
    "header",
    [
        "edit_image,image,prompt",
        "source,target,prompt",
        "input,output,instruction",
        "Before,After,text",
        "original,edited,caption",
    ],
)
def test_usual_columns_of_edits(tmp_path, header):
    (tmp_path / "metadata.csv").write_text(f"{header}\na.png,b.png,night\nb.png|c.png,d.png,mix")
    assert found(tmp_path) == [
        ("x2i", "night", ["a.png", "b.png"]),
        ("x2i", "mix", ["b.png", "c.png", "d.png"]),
    ]


def test_columns_that_say_where_a_picture_is_from_are_no_references(tmp_path):
    table = "file_name,text,source,url\na.png,a fox,my camera,https://example.com/a.png"
    (tmp_path / "metadata.csv").write_text(table)
    assert found(tmp_path) == [("t2i", "a fox", ["a.png"])]


@pytest.mark.parametrize("cell", ["b.png", ["b.png"], {"path": "b.png"}, '"C:\\b.JPG"'])
def test_an_unused_column_that_names_pictures_is_refused(tmp_path, caplog, cell):
    row = {"file_name": "a.png", "text": "night", "old": cell}
    (tmp_path / "metadata.jsonl").write_text(json.dumps(row))
    assert "--column reference=old" in fault(tmp_path) and "unused=old" in fault(tmp_path)
    assert found(tmp_path, columns={"unused": ["old"]}) == [("t2i", "night", ["a.png"])]
    assert caplog.messages == []


def test_every_column_flag_counts_in_its_order(tmp_path):
    (tmp_path / "metadata.csv").write_text("file_name,text,x,y\na.png,mix,x.png,y.png")
    for given in (["reference=y", "reference=x"], {"reference": ["y", "x"]}):
        assert found(tmp_path, columns=_columns(given))[0][2] == ["y.png", "x.png", "a.png"]


@pytest.mark.parametrize("in_table", [False, True])
def test_the_lines_of_captions_are_refused_until_they_are_explained(tmp_path, in_table):
    caption = "a sun\n\n a gold circle\n"
    write(tmp_path, "a.png", "b.png", a=caption, b=caption)
    if in_table:
        rows = [{"file_name": name, "text": caption} for name in ("a.png", "b.png")]
        (tmp_path / "metadata.json").write_text(json.dumps(rows))
    assert "--caption-lines join" in fault(tmp_path)
    expected = {"join": (caption.strip(),), "alternatives": ("a sun", "a gold circle")}
    for how, prompts in expected.items():
        examples, _ = find_examples(DataSource(tmp_path, caption_lines=how))
        assert [example.prompts for example in examples] == [prompts] * 2


def test_a_list_of_texts_is_read_as_lines(tmp_path):
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "1.png", "text": ["a", "b"]}')
    assert "--caption-lines" in fault(tmp_path)
    [example], _ = find_examples(DataSource(tmp_path, caption_lines="alternatives"))
    assert example.prompts == ("a", "b")


def test_each_alternative_is_trained_on_as_if_it_were_the_caption(pictures, tiny):
    alone = []
    for caption in ("a sun", "a gold circle"):
        write(pictures, **{"0": caption})
        alone.append(tuple(encoded(pictures, tiny)[0].conditional.ids))
    write(pictures, **{"0": "a sun\na gold circle"})
    example = encoded(pictures, tiny, caption_lines="alternatives")[0]
    seen = Counter(tuple(one.ids) for one in batch_for_step([example], 0, 200, 0, 0))
    assert seen.keys() == set(alone) and min(seen.values()) > 70


@pytest.mark.parametrize("split", ["test", "data/test", "data/Validation", "images/val2017"])
@pytest.mark.parametrize("in_table", [False, True])
def test_test_splits_are_left_out_at_any_depth(tmp_path, caplog, split, in_table):
    root = tmp_path / "test"
    write(root, "test tubes/a.png", f"{split}/b.png")
    if in_table:
        rows = f"file_name,reference\ntest tubes/a.png\n./{split}/b.png\nc.png,{split}/b.png"
        (root / "metadata.csv").write_text(rows)
    assert found(root, prompt="any") == [("t2i", "any", ["a.png"])]
    assert caplog.messages == [f"{root}: test and validation splits are left out: {split}."]


def test_a_split_column_leaves_rows_out(tmp_path, caplog):
    (tmp_path / "metadata.csv").write_text("file_name,text,split\na.png,a,train\nb.png,b,Test")
    assert found(tmp_path) == [("t2i", "a", ["a.png"])]
    assert "splits are left out: 1." in caplog.text


@pytest.mark.parametrize(
    ("encoding", "captions", "in_utf_8"),
    [
        ("cp1252", ["a naïve painting", "a sign that says £5", "a café", "crème", "a fox"], "é"),
        ("cp1250", ["a view of Łódź", "a portrait of Dvořák"], "é"),
        ("gbk", ["一只猫", "红色的花", "狗", "山水画", "一个女孩", "太阳", "树", "夜晚"], "小狗"),
    ],
)
def test_one_encoding_is_guessed_for_the_data_set(tmp_path, caplog, encoding, captions, in_utf_8):
    contents = [text.encode(encoding) for text in captions] + [in_utf_8.encode()]
    for index, content in enumerate(contents):
        write(tmp_path, f"{index}/a.png", **{f"{index}/a": content})
    assert [prompt for _, prompt, _ in found(tmp_path)] == [*captions, in_utf_8]
    [note] = caplog.messages
    assert "not UTF-8" in note and "encoding" in note


def test_a_story_without_its_references_is_refused(tmp_path):
    record = {"version": 1, "prompt": "a tale", "omitted_references": 1, "segments": []}
    (tmp_path / "segments.json").write_text(json.dumps(record))
    assert "references that it does not hold" in fault(tmp_path)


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


def with_another_encoder(model, folder):
    """A copy of the model's VQ network with the same codebook."""
    path = shutil.copytree(model / "vq", folder) / "model.ckpt"
    tensors = torch.load(path)
    torch.save(tensors | {"quant_conv.weight": -tensors["quant_conv.weight"]}, path)
    return folder


def test_another_encoder_does_not_get_the_cached_codes(pictures, tiny, tmp_path, cache):
    def codes(**options):
        return encoded(pictures, tiny, **options)[0].conditional.answer.tolist()

    first, other = codes(), with_another_encoder(tiny, tmp_path / "vq")
    second = codes(vq=other)
    shutil.rmtree(cache)
    assert first != second == codes(vq=other)


def test_an_example_is_the_sequence_that_sampling_went_through(pictures, tiny, tmp_path):
    request = Request("make it red", images=[pictures / "1.png"], area=48 * 48, max_text_tokens=0)
    with Pipeline.load(ModelOptions(model=tiny, device="cpu")) as pipeline:
        result = pipeline.generate(replace(request, embed_references=True))
        references = [ImageSegment(one.grid, one.codes) for one in result.settings[0].references]
        prompt = pipeline.plan(request).spec(references).prompt
        ending = (
            pipeline.checkpoint.vocabulary.answer_end,
            pipeline.checkpoint.vocabulary.sequence_end,
        )
    save_picture(result.images[0], tmp_path / "made.png", result.settings[0])
    row = {"file_name": "made.png", "text": "make it red", "reference": "pictures/1.png"}
    (tmp_path / "metadata.jsonl").write_text(json.dumps(row))
    [example] = encoded(tmp_path / "metadata.jsonl", tiny)
    for sequence, start in zip(
        example[:2], (prompt.conditional, prompt.unconditional), strict=True
    ):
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
    kinds = [[s.kind for s in parse(one.answer.tolist(), vocabulary)] for one in from_file[:2]]
    assert kinds == [["global_cot", "text", "image", "text", "image_cot", "image"], ["image"] * 2]
