import contextlib
import json
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from emu_gen.errors import InputError
from emu_gen.media.metadata import read_settings
from emu_gen.media.pictures import open_picture
from emu_gen.media.settings import Settings
from emu_gen.media.story import StoryFolder
from emu_gen.media.story_file import read_story, write_story
from emu_gen.sizes import Grid
from emu_gen.stream.parser import TextSegment
from tests.checkpoints import DATA

BAAI = (DATA / "story.pb").read_bytes()
PICTURE = Image.new("RGB", (32, 16), "red")
SETTINGS = Settings({"prompt": "fox"}, {}, Grid(1, 2), (1, 2))
WORDS = '</p></title><script>alert("x")</script> &amp; {x} ${x} <|image end|>\n一只猫'


def text(words, kind="text"):
    return TextSegment(kind, (), words)


def outline(story):
    return [(p.kind, p.text) if isinstance(p, TextSegment) else "picture" for p in story.parts]


class Page(HTMLParser):
    """The texts and pictures of a page in order, each with the elements around it."""

    def __init__(self, folder):
        super().__init__()
        self.open, self.items = [], []
        self.feed((folder / "index.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        if tag == "img":
            self.items.append((" ".join([*self.open, tag]), dict(attributes)["src"]))
        elif tag != "meta":
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if data.strip() and self.open[-1] not in ("title", "style", "summary"):
            self.items.append((" ".join(self.open), data))


def record(folder):
    return json.loads((folder / "segments.json").read_text(encoding="utf-8"))


def test_the_page_reads_in_order_with_reasoning_apart_and_text_as_text(tmp_path):
    story = StoryFolder(tmp_path, WORDS, [PICTURE])
    story.add_text("global_cot", "plan")
    story.add_text("text", WORDS)
    story.add_text("text", " \n")
    story.add_text("image_cot", WORDS)
    path = story.add_picture(PICTURE, SETTINGS)
    story.finish("<full>")
    assert Page(tmp_path).items == [
        ("header h1", WORDS),
        ("header img", "reference-1.png"),
        ("main details p", "plan"),
        ("main p", WORDS),
        ("main details p", WORDS),
        ("main img", "image-001.png"),
        ("footer", "Ended: <full>"),
    ]
    assert read_settings(path) == SETTINGS
    assert record(tmp_path) == {
        "format": "emu-gen story",
        "version": 1,
        "prompt": WORDS,
        "references": [{"file": "reference-1.png", "size": [32, 16]}],
        "segments": [
            {"type": "global_cot", "text": "plan"},
            {"type": "text", "text": WORDS},
            {"type": "image_cot", "text": WORDS},
            {"type": "image", "file": "image-001.png", "size": [32, 16], "grid": [1, 2]},
        ],
        "ended": "<full>",
    }


def test_the_folder_is_whole_after_every_addition(tmp_path):
    story = StoryFolder(folder := tmp_path / "new", "fox", [PICTURE])
    assert not folder.exists()  # a command that is refused leaves nothing
    for count in range(1, 5):
        story.add_picture(PICTURE, None) if count % 2 else story.add_text("text", "words")
        items = Page(folder).items
        assert (len(record(folder)["segments"]), record(folder)["ended"]) == (count, None)
        assert (len(items), items[-1]) == (count + 3, ("footer", "Not finished."))
        shown = {name for where, name in items if where.endswith("img")}
        assert {path.name for path in folder.iterdir()} == shown | {"index.html", "segments.json"}


def test_an_earlier_story_is_replaced_from_the_first_addition_on(tmp_path, caplog):
    first = StoryFolder(tmp_path, "first")
    first.add_picture(PICTURE, None)
    first.add_picture(PICTURE, None)
    second = StoryFolder(tmp_path, "second")
    assert record(tmp_path)["prompt"] == "first"
    second.add_picture(PICTURE, None)
    second.finish("complete")
    assert (len(record(tmp_path)["segments"]), record(tmp_path)["ended"]) == (1, "complete")
    assert Page(tmp_path).items[-1] == ("footer", "Ended: the answer is complete")
    assert "image-002.png" in caplog.text


@pytest.mark.parametrize("name", ["index.html", "segments.json"])
def test_someone_elses_file_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} is not from emu-gen"):
        StoryFolder(tmp_path, "fox")


def test_baais_story_file_is_read():
    story = read_story(BAAI, "story.pb")
    assert story.prompt == "Tell a story about this place."
    assert [open_picture(one).size for one in story.references] == [(192, 124)]
    assert outline(story) == [
        ("global_cot", "Two scenes."),
        ("text", "First the sun rose."),
        ("image_cot", "A sunrise."),
        "picture",
        ("text", "Then it set."),
        "picture",
    ]
    first = open_picture(DATA / "images" / "story-0.png")
    assert open_picture(story.parts[3]).tobytes() == first.tobytes()


def test_the_story_file_we_write_is_baais_byte_for_byte(tmp_path, monkeypatch):
    story = read_story(BAAI, "story.pb")
    stored = [one for one in story.references + story.parts if isinstance(one, bytes)]
    by_pixels = {open_picture(one).tobytes(): one for one in stored}
    # How a PNG is compressed depends on the build of zlib, so that much is taken from their file.
    monkeypatch.setattr(Image.Image, "save", lambda im, out, _: out.write(by_pixels[im.tobytes()]))
    write_story(tmp_path / "a.pb", story.prompt, story.references, story.parts)
    assert (tmp_path / "a.pb").read_bytes() == BAAI


def test_a_story_may_start_with_pictures_and_end_with_reasoning(tmp_path):
    parts = [PICTURE, PICTURE, text(WORDS), text("b"), text("next", "image_cot")]
    write_story(tmp_path / "a.pb", WORDS, [], parts)
    story = read_story((tmp_path / "a.pb").read_bytes(), "a.pb")
    assert story.prompt == WORDS
    texts = [("text", WORDS), ("text", "b"), ("image_cot", "next")]
    assert outline(story) == ["picture", "picture", *texts]
    assert open_picture(story.parts[0]).tobytes() == PICTURE.tobytes()


def test_unknown_fields_are_ignored():
    assert read_story(b"\x0a\x02id" + BAAI, "a.pb") == read_story(BAAI, "a.pb")


@pytest.mark.parametrize("data", [b"", BAAI[:-1], BAAI[:1000], b"hello world"], ids=range(4))
def test_a_damaged_story_file_is_named(data):
    with pytest.raises(InputError, match=r"a\.pb .*no story file"):
        read_story(data, "a.pb")


@given(st.integers(0, 80), st.binary(max_size=4))
def test_any_story_file_is_read_or_raises_our_error(at, junk):
    with contextlib.suppress(InputError):
        assert isinstance(read_story(BAAI[:at] + junk + BAAI[at + len(junk) :], "a.pb").prompt, str)
