import codecs
import csv
import datetime
import io
import json
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emu_gen.batch.columns import ColumnOptions, read_renamed
from emu_gen.batch.prompt_files import prompt_schema
from emu_gen.batch.row_parser import read_rows
from emu_gen.batch.rows import RowOptions
from emu_gen.errors import InputError
from emu_gen.io.terminal import shell_words
from emu_gen.tables.delimited import find_header, read_lines
from emu_gen.tables.rows import RowErrors
from tests.batch.folders import write, write_picture, write_rows
from tests.systems import set_home

ODD = 'a "fox", <|image end|> {x} ${x} [red] <b>; 一只猫 # 1: yes'
CLEAN = [(ODD, 7), ("no", None)]
QUOTED = '"' + ODD.replace('"', '""') + '"'
IN_JSON = json.dumps(ODD, ensure_ascii=False)
EDITS = '{"7": {"id": "shapes/one.png", "prompt": "make it green", "edit_type": "adjust"}}'
ROW = f'{{"prompt": {IN_JSON}, "seed": 7}}'


def read(path, **reading):
    errors = RowErrors(Path(path))
    rows = read_rows(Path(path), RowOptions(**{"defaults": {}} | reading), errors)
    if errors:
        raise errors.combined()
    return rows


def refusal(name, content, **reading):
    with pytest.raises(InputError) as caught:
        read(write(name, content), **reading)
    return str(caught.value)


FORMS = {
    "plain.csv": f"prompt,seed\n{QUOTED},7\nno,\n",
    "semicolons.csv": f"Prompt;Seed\n{QUOTED};7,00\n;\nno;\n",
    "tabs.csv": f"PROMPT\tseed\n{ODD}\t7\nno\n",
    "excel unicode.txt": f"Prompt\tSeed\n{QUOTED}\t7.0\nno\t\n",
    "titled.csv": f"My pictures,,\n,,\nseed,prompt,\n7,{QUOTED},\n,no,\n",
    "title like a header.csv": f"Prompts, March\nprompt,seed\n{QUOTED},7\nno\n",
    "sep line.csv": f"sep=;\nprompt;seed\n{QUOTED};7\nno\n",
    "lined up.csv": f"prompt , seed\n{QUOTED}  , 7\nno    ,\n",
    "pandas.csv": f",prompt,seed\n0,{QUOTED},7.0\n1,no,\n",
    "joined.csv": f"prompt,seed\n{QUOTED},7\nprompt,seed\nno,\n",
    "notepad.CSV.txt": f"prompt,seed\n{QUOTED},7\nno,",
    "from a chat.csv": f"```csv\nprompt,seed\n{QUOTED},7\nno,\n```\n",
    "lines.jsonl": f'{ROW}\n\n"no"\n',
    "lines misnamed.json": f'{ROW}\n{{"Prompt": "no", "seed": null}}\n',
    "lines misnamed.txt": f'{ROW}\n{{"prompt": "no"}}\n',
    "list misnamed.jsonl": f'[\n{ROW},\n"no"\n]',
    "jq.jsonl": f'{{\n "prompt": {IN_JSON},\n "seed": 7\n}}\n{{\n "prompt": "no"\n}}\n',
    "list.json": f'[{ROW}, "no"]',
    "wrapped.json": f'{{"prompts": [{ROW}, "no"]}}',
    "by id.json": f'{{"a": {ROW}, "b": "no"}}',
    "list.yaml": f"- prompt: '{ODD}'\n  seed: 007\n- no\n",
    "wrapped.yml": f"prompts:\n  - prompt: |\n      {ODD}\n    Seed: 7\n  - no\n",
}
SAVINGS = {
    "utf-8": lambda text: text.encode(),
    "bom and crlf": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows_however_it_is_saved(name):
    for saving, save in SAVINGS.items():
        rows = read(write(name, save(FORMS[name])))
        assert [(row.request.prompt, row.request.seed) for row in rows] == CLEAN, saving


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
def test_each_line_of_a_text_file_is_a_prompt_as_typed(save):
    lines = [
        "a quick, prompt, polite waiter",
        ODD,
        "# 1 fan",
        '"OPEN" sign',
        "import taxes",
        "a\u2028b",
        ODD,
    ]
    rows = read(write("p.txt", save("\n\n".join(lines))))
    assert [row.request.prompt for row in rows] == lines
    assert [row.index for row in rows] == list(range(7))


def test_commas_and_quotes_in_a_lone_column_belong_to_the_prompt():
    rows = read(write("p.csv", 'prompt\na fox, red\n"OPEN" sign\n"two\nlines"\n'))
    assert [row.request.prompt for row in rows] == ["a fox, red", '"OPEN" sign', "two\nlines"]


@settings(max_examples=60)
@given(st.lists(st.text('ab ,;\t|"\n', min_size=1), min_size=1), st.sampled_from(",;\t"))
def test_whatever_a_csv_library_writes_is_read_back(prompts, delimiter):
    out = io.StringIO()
    rows = [("seed", "prompt"), *enumerate(prompts)]
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(rows)
    lines, errors = out.getvalue().split("\n"), RowErrors(Path("p.csv"))
    entries = list(read_lines(lines, find_header(lines, prompt_schema(RowOptions({}))), errors))
    assert [entry.value.get("prompt", "") for entry in entries] == [one.strip() for one in prompts]
    assert not errors


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("p.csv", 'Title\nprompt,top_k\n"a\nb",0\n\nc,1\nd,0\n', "lines 3, 7"),
        ("p.jsonl", '"a"\n\n{"prompt": "b", "top_k": 0}\n', "line 3"),
        ("p.json", '{"prompts":\n["a [",\n\n {"prompt": "b",\n"top_k": 0}]}', "line 4"),
        ("p.json", '{"x": "a",\n"y":\n{"prompt": "b", "top_k": 0}}', "line 2"),
        ("p.yaml", "# note\nprompts:\n- a\n- prompt: b\n  top_k: 0\n", "line 4"),
    ],
)
def test_a_fault_names_the_line_where_its_row_begins(name, content, lines):
    assert refusal(name, content).startswith(f"{name}, {lines}: top_k: must be")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("p.txt", " \n", "holds no prompts"),
        ("p.csv", "prompt\n", "holds no prompts"),
        ("p.csv", "caption,seed\na,1\n", "no column named prompt"),
        ("p.csv", "prompt,seed\na fox, red,7\n", "line 2: a value is under no column name"),
        ("p.csv", 'prompt,seed\n"a fox,7\nb,8\n', "line 2: a cell starts with a quote"),
        ("p.csv", "prompt,seed,seed\na,1,2\n", "line 1: the column 'seed' is given twice"),
        ("p.csv", "prompt,seed,Seed\na,1,2\n", "line 2: seed is given twice"),
        ("p.csv", "prompt,seed\n,3\n", "line 2: there is no prompt"),
        ("p.csv", "prompt,seed\na,1.23457E+18\n", "seed: must be a whole number"),
        ("p.csv", "prompt,guidence\na,3\n", "Did you mean guidance?"),
        ("p.csv", "prompt,Made by\na,me\n", f"add --keep {shell_words('Made by')}"),
        ("p.csv", "prompt,width\na,64\n", "width and height together"),
        ("p.csv", "prompt,id\na,../up\n", "id: names the row's files"),
        ("p.csv", "prompt,n\na,0\n", "n: must be a whole number"),
        ("p.csv", "prompt,image\na,gone.png\n", "gone.png: no such file"),
        ("p.jsonl", '{"prompt": "a", "tag": "colors"}', "Add --layout geneval"),
        ("p.jsonl", '"a"\n{"prompt": "b"\n"c"\n', "line 2: not valid JSON"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        ("p.jsonl", '"a"\n7\n', "line 2: a row must be a prompt"),
        ("p.jsonl", '{"prompt": "\\ud800"}', "not UTF-8"),
        ("p.json", '[\n"a",\n"b"\n"c"]', "line 4: not valid JSON"),
        ("p.json", "[" * 100_000, "nested too deeply"),
        ("p.json", '{"seed": 1, "prompts": ["a"]}', "seed cannot stand beside prompts"),
        ("p.yaml", "- a sign: OPEN\n", "put that in quotes"),
        ("p.yaml", "a fox\na cat\n", "holds no list"),
        ("p.xlsx", b"PK\3\4\0", "Export the table as CSV"),
        ("p.ods", b"PK\3\4\0", "Export the table as CSV"),
        ("p.csv", "prompt,a,b\nx,1,\ny,,2\n", "lines 2, 3: unknown columns 'a', 'b'"),
        ("p.csv", "prompt,a,b\nx,1,2\n", f"add --keep {shell_words('a,b')}."),
        ("p.csv", "prompt,source\nx,a.JPG\n", "add --column image=source."),
        ("p.csv", "category,id,prompt_en\na,0,b\n", "add --column prompt=prompt_en."),
        ("p.jsonl", '{"caption": "a"}', "add --column prompt=caption."),
        ("p.json", '{"a": "x", "b": "y", "b": "z"}', "'b' is given twice"),
        ("p.json", EDITS, "add --column image=id."),
        ("p.py", "x = 1", "is a script or source file"),
        ("p.txt", "#!/bin/sh\nls\n", "is a script or source file"),
        ("p.txt", 'import os\ntask_type = "t2i"\n', "from-baai.md"),
        ("p.md", "# Ideas\n- a fox\n", "Markdown"),
        ("p.png", "", "is a picture"),
        ("p.yaml", "- &a {prompt: a, seed: *a}", "aliases repeat more than the limit"),
        ("p.csv", "prompt,n\n" + "a,10000\n" * 1000, "limit of 1,000,000 outputs"),
        ("p.txt", "a\n" * 1_000_001, "limit of 1,000,000 outputs"),
        *(
            ("p.jsonl", json.dumps({"prompt": "a", "id": f"a{mark}b"}), "names the row's files")
            for mark in "\n\x1b\x7f\x9b\u061c\u200f\u2028\u202e\u2067\ud800"
        ),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_refusals_say_the_cause(name, content, words):
    assert words in refusal(name, content)


def test_a_fault_of_every_row_takes_one_line():
    message = refusal("p.csv", "prompt,sead\n" + "a,1\n" * 1000)
    assert "and 992 more: unknown column 'sead'" in message
    assert "\n" not in message


def test_kept_columns_are_data_even_with_an_options_name():
    path = write("p.csv", "prompt,Category,size\na,Animals,large\n")
    (row,) = read(path, columns=ColumnOptions(keep=("category", "size")))
    assert (row.data, row.request.size) == ({"Category": "Animals", "size": "large"}, None)


def test_columns_as_other_tools_name_them():
    (row,) = read(write("p.csv", "Prompt,negativePrompt,CFG Scale,Width,Height\na,b,2,64,32.0\n"))
    request = row.request
    assert (request.negative_prompt, request.guidance, request.size) == ("b", 2, (64, 32))


def test_a_row_wins_over_the_flags_and_takes_those_that_fit_its_task():
    path = write_rows(
        "a",
        {"prompt": "b", "aspect": "2:1", "guidance": 9},
        {"prompt": "c", "task": "ask"},
        {"prompt": "d", "task": "story"},
    )
    rows = read(path, defaults={"size": "32x32", "guidance": "2", "max_images": "3"})
    assert [(r.request.size, r.request.guidance, r.request.max_images) for r in rows] == [
        ((32, 32), 2, None),
        (None, 9, None),
        (None, None, None),
        ((32, 32), 2, 3),
    ]


def test_references_are_relative_to_the_file(tmp_path, monkeypatch):
    set_home(monkeypatch, tmp_path)
    a, b = write_picture("set/my 图/a;1.png").absolute(), write_picture("b.png").absolute()
    content = (
        "prompt,Image 1,Image 2\nx,my 图/a;1.png,~/b.png\ny,my 图\\a;1.png\nz,../b.png|../b.png\n"
    )
    rows = read(write("set/p.csv", content))
    found = [[path.resolve() for path in row.request.images] for row in rows]
    assert found == [[a, b], [a], [b, b]]
    assert rows[0].request.task == "x2i"


def test_a_folder_has_a_prompt_a_file_in_counting_order():
    for name in ("10.txt", "2.txt", "partiprompts3.txt", "._2.txt", "README.md"):
        write(f"dpg/{name}", f"first of {name}\nsecond line\n")
    rows = read("dpg")
    assert [row.id for row in rows] == ["2", "10", "partiprompts3"]
    assert rows[0].request.prompt == "first of 2.txt\nsecond line"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "Title\nPrompt EN;prompt;Nr\na fox;一只狐狸;7\n"),
        ("p.txt", "prompt_en,prompt,nr\na fox,一只狐狸,7\n"),
        ("p.json", '{"prompt_en": "a fox", "prompt": "一只狐狸", "nr": 7}'),
        ("p.yaml", "- {promptEn: a fox, prompt: 一只狐狸, nr: 7}"),
    ],
)
@pytest.mark.parametrize(
    "given",
    [
        ["prompt=prompt_en", "seed=nr"],
        "prompt=prompt_en,seed=nr",
        {"prompt": "prompt_en", "seed": "nr"},
    ],
)
def test_a_column_can_stand_for_one_of_ours_which_is_then_data(name, content, given):
    (row,) = read(write(name, content), columns=ColumnOptions(read_renamed(given)))
    assert (row.request.prompt, row.request.seed, row.data) == ("a fox", 7, {"prompt": "一只狐狸"})


def test_edits_whose_id_is_the_picture(caplog):
    path, picture = write("edits.json", EDITS), write_picture("shapes/one.png")
    (row,) = read(path, columns=ColumnOptions(read_renamed("image=id"), ("edit_type",)))
    assert (row.id, row.request.images) == ("7", (picture.absolute(),))
    assert not caplog.records
    read(path, columns=ColumnOptions(keep=("id", "edit_type")))
    assert "To edit those pictures, add --column image=id." in caplog.text


def test_beside_a_named_column_only_doubtful_ones_are_errors(caplog):
    caplog.set_level("INFO")
    columns = ColumnOptions(read_renamed("prompt=prompt_en"))
    (row,) = read(write("p.csv", "category,prompt_en,prompt_zh\na,b,c\n"), columns=columns)
    assert (row.request.prompt, row.data) == ("b", {"category": "a", "prompt_zh": "c"})
    assert "no effect on the pictures: category, prompt_zh." in caplog.text
    table = "category,prompt_en,guidence,source\na,b,2,c.jpg\n"
    assert "unknown columns 'guidence', 'source'." in refusal("p.csv", table, columns=columns)


def test_a_named_column_must_be_there():
    columns = ColumnOptions(read_renamed("image=source"))
    assert "no row has a value under source" in refusal("p.txt", "a fox", columns=columns)


def test_baais_names_are_columns_too():
    path = write("p.csv", "prompt,image_top_k,target_height,target_width\na,5,2,4\n")
    (row,) = read(path)
    assert (row.request.top_k, row.request.size) == (5, (64, 32))


def test_prompts_that_a_yaml_comment_cuts_get_a_note(caplog):
    read(write("p.yaml", "- a sign that says #1 Dad\n- 'a #2'\n- prompt: a circle in #ff0000\n"))
    assert "p.yaml, lines 1, 3: YAML drops" in caplog.text


def test_yaml_rows_can_share_options():
    rows = read(write("p.yaml", "- &base {prompt: a, seed: 7}\n- {<<: *base, prompt: b}"))
    assert [(row.request.prompt, row.request.seed) for row in rows] == [("a", 7), ("b", 7)]


def test_an_id_may_hold_the_joiners_of_persian():
    assert read(write_rows({"prompt": "a", "id": "می\u200cروم"}))[0].id == "می\u200cروم"


def test_a_folder_of_short_prompts_gets_one_guess_of_their_encoding(caplog):
    prompts = ["a naïve fox", "£5", "un café à Paris", "une forêt en été", "a crème brûlée"]
    for number, prompt in enumerate(prompts):
        write(f"set/{number}.txt", prompt.encode("cp1252"))
    assert [row.request.prompt for row in read("set")] == prompts
    assert caplog.text.count("not UTF-8") == 1


def write_workbook(**sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("p.xlsx")
    return "p.xlsx"


def test_a_workbook_is_read_as_its_table(caplog):
    table = [["My pictures"], [], [None, "Prompt", "Seed", "aspect"]]
    table += [[None, f"{ODD}\n2", 7.0, datetime.time(16, 9)], [], [None, 1984]]
    rows = read(write_workbook(notes=[["hello"]], first=table, second=[["prompt"], ["b"]]))
    assert [(r.location, r.request.prompt, r.request.seed, r.request.aspect) for r in rows] == [
        (4, f"{ODD}\n2", 7, 16 / 9),
        (6, "1984", None, None),
    ]
    assert "Only 'first' is read" in caplog.text


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([["caption"], ["a"]], "add --column prompt=caption"),
        ([["prompt", "seed"], ["a", "=1+1"]], "line 2: a formula"),
        ([["prompt"], ["#REF!"]], "line 2: a formula"),
        ([["prompt", "seed"], ["a", 1.23456789012346e18]], "line 2: seed: must be a whole"),
        ([["prompt", "aspect"], ["a", datetime.date(2026, 9, 16)]], "line 2: aspect: must be"),
    ],
)
def test_what_a_workbook_has_lost_is_refused(rows, words):
    with pytest.raises(InputError, match=words):
        read(write_workbook(rows=rows))


def write_sheet(rows, merged=(), hidden=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    for one in hidden:
        sizes = book.active.row_dimensions if type(one) is int else book.active.column_dimensions
        sizes[one].hidden = True
    book.save("p.xlsx")
    return "p.xlsx"


SHAPES = [["prompt", "aspect"], ["a", "2:1"], ["b"], ["c"], ["d"]]


@pytest.mark.parametrize(
    ("merged", "hidden", "expected"),
    [
        (["B2:B4"], [], [(0, "a", 2), (1, "b", 2), (2, "c", 2), (3, "d", None)]),
        (["B2:B9"], [], [(0, "a", 2), (1, "b", 2), (2, "c", 2), (3, "d", 2)]),
        (["A2:A3"], [], [(0, "a", 2), (1, "c", None), (2, "d", None)]),  # one tall row
        ([], [3, 4], [(0, "a", 2), (3, "d", None)]),
        (["B2:B4"], [2], [(1, "b", 2), (2, "c", 2), (3, "d", None)]),
    ],
)
def test_a_workbook_is_read_as_it_looks(caplog, merged, hidden, expected):
    rows = read(write_sheet(SHAPES, merged, hidden))
    assert [(row.index, row.request.prompt, row.request.aspect) for row in rows] == expected
    assert (f"hidden rows are left out: {len(hidden)}," in caplog.text) == bool(hidden)


def test_a_merged_prompt_serves_each_of_its_rows_under_a_merged_title():
    table = [["My pictures"], ["prompt", "seed"], ["a", 1], [None, 2]]
    rows = read(write_sheet(table, ["A1:B1", "A3:A4"]))
    assert [(row.request.prompt, row.request.seed) for row in rows] == [("a", 1), ("a", 2)]


def test_a_hidden_column_of_notes_and_a_hidden_broken_formula_are_left_out():
    table = [["prompt", "notes"], ["a", "mine"], ["#REF!"]]
    assert [row.data for row in read(write_sheet(table, hidden=["B", 3]))] == [None]


@pytest.mark.parametrize(
    ("merged", "hidden", "words"),
    [
        (["A3:B3"], [], "line 3: one cell is merged across prompt and aspect"),
        ([], ["B"], "the column 'aspect' is hidden"),
        ([], [2, 3, 4, 5], "holds no prompts"),
    ],
)
def test_a_workbook_that_can_mean_two_things_is_refused(merged, hidden, words):
    with pytest.raises(InputError, match=words):
        read(write_sheet(SHAPES, merged, hidden))
