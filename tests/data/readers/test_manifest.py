import json
import unicodedata

import pytest

from ovdu.errors import OvduError
from tests.data.trees import read, write_pictures

HEADER = "path,class,domain,split\n"
ROWS = "photo/dog/00.png,dog,photo,train\nsketch/train/01.png,train,sketch,test\n"
CLEAN = HEADER + ROWS
EXPECTED = [("photo/dog/00.png", "photo", "dog", "train"), ("sketch/train/01.png", "sketch", "train", "test")]

VARIANTS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "padded": " Path , CLASS ,Domain, Split \n" + ROWS.replace(",", " , "),
    "synonyms": "File Name,Label,Style,Subset\n" + ROWS,
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title": 'Pictures by "domain", 2024;v2\nsep=,\n\n' + CLEAN,
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "line breaks in cells": 'path,class,domain,split,"notes\n(ours, yours)"\n'
    + ROWS.replace("\n", ',"Seen on a wall.\r\nTags: a, b, ""c"", d, e, f\n"\n'),
    "long cells": HEADER.replace("\n", ",mask\n") + ROWS.replace("\n", f",{'0' * 200_000}\n"),
    "quotes inside a cell": HEADER.replace("\n", ",notes\n") + ROWS.replace("\n", ',"Big" at 12"\n'),
    "joined exports": CLEAN + CLEAN.replace("photo/", "./photo/"),
}


def read_manifest(tree, text, name="manifest.csv", **options):
    (tree / name).write_text(text, encoding="utf-8", newline="")
    return read(tree / name, **options)


def entries(catalogue):
    return [(p.name, p.domain, p.label, p.side) for p in catalogue.pictures]


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_a_manifest_as_people_save_it_reads_like_the_clean_one(tree, text):
    catalogue = read_manifest(tree, text)
    assert (entries(catalogue), catalogue.skipped) == (EXPECTED, ())


@pytest.mark.parametrize("name", ["dog, Canis familiaris", "dog (young)", "[old] dog"])
def test_a_name_that_only_resembles_a_list_is_a_name(tree, name):
    assert name in read_manifest(tree, f'{CLEAN}photo/dog/01.png,"{name}",photo,\n').classes


@pytest.mark.parametrize("domain", ["photo.", "\uff50\uff48\uff4f\uff54\uff4f", "pho\u200bto"])
def test_a_slip_of_the_hand_or_of_a_spreadsheet_makes_no_new_domain_or_class(tree, domain):
    rows = f"photo/dog/00.png,3,photo\nphoto/dog/01.png,3.0,{domain}\nphoto/train/00.png,3,photo\n"
    catalogue = read_manifest(tree, "path,class,domain\n" + rows)
    assert (catalogue.domains, catalogue.classes, len(catalogue.pictures)) == (("photo",), ("3",), 3)


@pytest.mark.parametrize("cell", ["NaN", "NA", "#N/A", "#DIV/0!", "NULL"])
def test_a_missing_value_is_no_class(tree, cell):
    catalogue = read_manifest(tree, f"{CLEAN}photo/dog/01.png,{cell},photo,\n")
    assert (entries(catalogue), [each.reason for each in catalogue.skipped]) == (
        EXPECTED,
        ["no class on line 4"],
    )


def test_json_lines_read_like_csv(tree):
    lines = [
        json.dumps(dict(zip(("Path", "domain", "label", "split"), row, strict=True))) for row in EXPECTED
    ]
    assert entries(read_manifest(tree, "\n\n".join(lines), "manifest.jsonl")) == EXPECTED


def test_columns_can_be_chosen_and_a_lost_class_column_is_reported(tree, warned):
    text = "path,object,domain,split\n" + ROWS
    assert read_manifest(tree, text).classes == ()
    assert "--column class=NAME" in warned[0]
    assert entries(read_manifest(tree, text, columns={"class": "Object"})) == EXPECTED


def test_accents_match_however_they_are_encoded(tree):
    write_pictures(tree, [unicodedata.normalize("NFD", "café.png")])
    assert entries(read_manifest(tree, "path,domain\ncafé.png,photo\n")) == [
        ("café.png", "photo", None, None)
    ]


def test_unusable_rows_are_skipped_with_the_reason(tree):
    extra = "gone.png,dog,photo\nphoto/dog/01.png,,photo\nphoto/dog/00.png,cat,photo\n"
    catalogue = read_manifest(tree, CLEAN + extra)
    assert entries(catalogue) == EXPECTED[1:]
    assert [entry.reason for entry in catalogue.skipped] == [
        "listed, but missing",
        "no class on line 5",
        "listed with two different domains or classes",
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("m.csv", "", "is empty"),
        ("m.csv", "id,notes", "no column of pictures"),
        ("m.csv", ROWS, "--column path=NAME"),
        ("m.csv", HEADER, "no rows"),
        ("m.csv", ROWS + CLEAN, "line 1, lists a picture above the header"),
        ("m.csv", HEADER + "gone.png,dog,photo,\n", "gone.png: listed, but missing"),
        ("m.csv", "path,label,category\n", "--column class=NAME"),
        ("m.csv", CLEAN.replace(",test", ",tset"), "line 3: Unknown split 'tset'. Did you mean 'test'"),
        ("m.csv", CLEAN.replace(",dog,", ",dog, small,"), "line 2, does not fit"),
        ("m.csv", CLEAN.replace(",dog,", ',"dog,'), "open quote"),
        ("m.csv", 'path,notes\na.png,"12 inch\nb.png,\n', "open quote"),
        ("m.csv", 'path,notes\nphoto/dog/00.png,"big\nphoto/dog/01.png,12"\n', "line 2, has a stray quote"),
        ("m.csv", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        *(
            ("m.csv", CLEAN.replace(",dog,", f",{cell},"), "is a list or an object.*--column class=none")
            for cell in ('"[0, 2]"', "['dog' 'cat']", '"{""choices"": [""dog""]}"', "\"('dog',)\"")
        ),
        ("m.csv", CLEAN + "photo/dog/01.png,dog|train,photo,\n", "is a list"),
        ("m.jsonl", '{"path": "a.png"}\n{"path"\n', "line 2, is not JSON"),
        ("m.jsonl", '[{"path": "a.png"}]', "not a JSON object"),
        ("m.xlsx", "", "save a spreadsheet as CSV"),
    ],
)
def test_a_faulty_manifest_names_the_cause(tree, name, text, message):
    with pytest.raises(OvduError, match=message):
        read_manifest(tree, text, name)
