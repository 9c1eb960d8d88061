"""Texts, pairs and labels, as people save them."""

import json

import pytest

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.texts.columns import parse_columns, read_samples
from tacticopt.data.texts.tables import read_table

CLASSES = {"NEGATIVE": 0, "POSITIVE": 1}
TEXTS = ["Warm, funny; and wise.", 'A "café" scene\nthat drags', "#1 on my list"]
LABELS = ["positive", "negative", "positive"]
BODY = (
    '"Warm, funny; and wise."|positive\n"A ""café"" scene\nthat drags"|negative\n'
    "#1 on my list|positive\n"
)
CSV = f"text|label\n{BODY}".replace("|", ",")
OBJECTS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]


@pytest.fixture
def read(tmp_path):
    def run(content, name="texts.csv", columns=(), wants_labels=True):
        (path := tmp_path / name).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return read_samples(read_table(path), parse_columns(columns), CLASSES, wants_labels)

    return run


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", CSV.encode("utf-8-sig")),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-16")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", f"sep=;\n Review |SENTIMENT\n{BODY}".replace("|", ";")),
        ("a.csv", f"Reviews of May,\n,\n{CSV},\n\n"),
        ("a.csv", BODY.replace("|", ",")),
        ("a.csv", f"Kommentar|Urteil\n{BODY}"),
        ("a.tsv", f"sentence|label\n{BODY}".replace("|", "\t")),
        ("a.jsonl", "\n".join(map(json.dumps, OBJECTS)) + "\n\n"),
    ],
)
def test_every_spelling_gives_the_same_samples(read, name, content):
    samples = read(content, name)
    assert (samples.texts, samples.labels) == ([(text,) for text in TEXTS], LABELS)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", 'text, "a\n\n# b\u2028c\n', [('text, "a',), ("# b\u2028c",)]),
        ("a.txt", "one film\t1\ntwo films\t0\n", [("one film",), ("two films",)]),
        ("a.csv", 'text\nyes, it is\n"no,\nit is not"\n', [("yes, it is",), ("no,\nit is not",)]),
        ("a.tsv", 'text\tlabel\n"Good" it is\t1\n', [('"Good" it is',)]),
        ("a.csv", ",body,stars\n0,a fine film,4.5\n1,not so,1\n", [("a fine film",), ("not so",)]),
        ("a.csv", '"text","label"\n"1","a film",1\n', [("a film",)]),
        ("a.csv", "hypothesis,premise,label\nb b,a a,1\n", [("a a", "b b")]),
        ("a.jsonl", '["a a", "b b"]\n', [("a a", "b b")]),
        ("a.jsonl", '"cut \\ud83d"\n', [("cut ?",)]),
        ("a.csv", "is it long,review\nis it good,review\n", [("is it long",), ("is it good",)]),
    ],
)
def test_the_texts_are_found(read, name, content, texts):
    assert read(content, name).texts == texts


def test_an_ambiguous_column_is_asked_for_by_name(read):
    content = "id,title,body,class,target\n1,A fine film,I liked it,1,0\n"
    with pytest.raises(InputError, match=r"(?s)'title' or 'body'.*--column text=title"):
        read(content)
    with pytest.raises(InputError, match=r"(?s)'class' or 'target'.*--column label=class"):
        read(content, columns="body")
    samples = read(content, columns=["text=Title", "pair=3", "label=target"])
    assert (samples.texts, samples.labels) == ([("A fine film", "I liked it")], ["0"])
    assert "1 pair from 'title' and 'body', with labels from 'target'" in samples.notices[0]
    assert read(content, columns={"text": "body", "label": None}).labels is None


def test_labels_that_are_no_classes_are_passed_over(read):
    assert read("sentence1,sentence2,label\na a,b b,3.8\n").labels is None
    assert read(CSV, wants_labels=False).labels is None
    assert read(CSV, columns="label=label", wants_labels=False).labels == LABELS


def test_rows_are_known_by_their_lines(read):
    samples = read(f"{CSV},positive\n")
    assert samples.places == ["line 2", "line 3", "line 5"]
    assert "for an empty text: 1 row, such as line 6" in samples.notices[-1]


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("a.csv", f"{CSV}yes, it is,positive\n", (), "line 6 has 3 columns, and the table has 2"),
        ("a.csv", 'text,label\ngood,1\n"never closed,1\nbad,0\n', (), "as a table: line 3"),
        ("a.csv", CSV.encode("cp1252"), (), "not UTF-8"),
        ("a.csv", "text,label\n", (), "no text in a.csv"),
        ("a.csv", "x,y\n1,2\n", (), "no text in a.csv"),
        ("a.txt", "", (), "no text in a.txt"),
        ("a.xlsx", b"PK", (), "Save the table as CSV"),
        ("a.jsonl", '{"text": "a"}\n{"text": }\n', (), "Line 2 of a.jsonl is not JSON"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', (), "line 2 is not an object"),
        ("a.csv", CSV, "text=txet", "Did you mean 'text'"),
        ("a.csv", CSV, "lable=label", "Did you mean 'label'"),
        ("a.csv", CSV, ["text", "label"], "two columns for the text"),
        ("a.csv", CSV, ["text", "pair=1"], "one column two roles"),
    ],
)
def test_a_faulty_file_gets_its_cause(read, name, content, columns, message):
    with pytest.raises(InputError, match=message):
        read(content, name, columns)


def test_texts_without_a_tokenizer_ask_for_one(tmp_path):
    (path := tmp_path / "texts.csv").write_text(CSV, encoding="utf-8")
    with pytest.raises(InputError, match="--preprocess hf:ID"):
        open_dataset(path, [TensorSpec("ids", "int64", ("batch", "sequence"))])
