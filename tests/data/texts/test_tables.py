"""Texts, pairs and labels, as people save them."""

import json

import pytest

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.texts.columns import parse_columns, read_samples
from tacticopt.data.texts.reader import _table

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
        asked = parse_columns(columns)
        table = _table(path, "input_ids", columns)
        return table and read_samples(table, asked, CLASSES, wants_labels)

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


FILMS = [("good film",), ("bad film",)], ["1", "0"]
ROWS = '{"text": "good film", "label": 1}', '{"text": "bad film", "label": 0}'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "good film,1\nbad film,0\n"),
        ("a.csv", "good film, 1\nbad film, 0\n"),
        ("a.csv", "1|good film\n0|bad film\n"),
        ("a.csv", "text, label\ngood film, 1\nbad film, 0\n"),
        ("a.csv", "0,1\ngood film,1\nbad film,0\n"),
        ("a.csv", ",0,1\n0,good film,1\n1,bad film,0\n"),
        ("a.csv", "review_1,good film,1\nreview_2,bad film,0\n"),
        ("a.csv", "Exported,2024\ntext,label\ngood film,1\nbad film,0\n"),
        ("a.csv", "# text,label\ngood film,1\nbad film,0\n"),
        ("a.csv", "text,label\ngood film,1\n\ufefftext,label\nbad film,0\n"),
        ("a.tsv", "text,label\ngood film,1\nbad film,0\n"),
        ("a.tsv", '"text"\t"label"\n"good film"\t1\n"bad film"\t0\n'),
        ("a.txt", "text\tlabel\ngood film\t1\n\t1\nbad film\t0\n"),
        ("a.txt", "good film\t1\n\t1\nbad film\t0\n"),
        ("a.txt", "My reviews\ntext\tlabel\ngood film\t1\nbad film\t0\n"),
        ("a.txt", "text,label\ngood film,1\nbad film,0\n"),
        ("a.json", "\n".join(ROWS)),
        ("a.json", f'{{"version": "1", "data": [{", ".join(ROWS)}]}}'),
        ("a.json", f'{{"0": {ROWS[0]}, "1": {ROWS[1]}}}'),
        ("a.json", '{"text":{"0":"good film","1":"bad film"},"label":{"1":0,"0":1}}'),
        ("a.json", '{"text":{"a":"good film","b":"bad film"},"label":{"a":1,"b":0}}'),
        ("a.json", '{"0":{"0":"good film","1":"bad film"},"1":{"0":1,"1":0}}'),
        ("a.json", '{"columns":["text","label"],"data":[["good film",1],["bad film",0]]}'),
        ("a.json", '[["good film",1],["bad film",0]]'),
        ("a.json", f'[{{"data": {ROWS[0]}}}, {{"data": {ROWS[1]}}}]'),
        ("a.jsonl", f'{{"id": "a", "data": {ROWS[0]}}}\n{{"id": "b", "data": {ROWS[1]}}}'),
        ("a.jsonl", '{"text": "good film", "label": [1]}\n{"text": "bad film", "label": [0]}'),
    ],
)
def test_every_layout_keeps_its_rows_and_labels(read, name, content):
    samples = read(content, name)
    assert (samples.texts, samples.labels) == FILMS


@pytest.mark.parametrize(
    ("name", "delimiter", "texts"),
    [
        ("a.tsv", "\t", ['"a good film', "very dull", 'it is 12"', "warm film"]),
        ("a.txt", "\t", ['"a good film', 'it is 12"']),
        ("a.tsv", "\t", ['"A title"', 'a 12" record', "warm film"]),
        ("a.tsv", "\t", ["good, warm; fine", "bad, slow; dull"]),
        ("a.csv", ",", ["good; warm film", "bad; slow film"]),
        ("a.csv", ",", ["good film | BBC", "bad film | CNN"]),
        ("a.csv", ";", ["good, warm film", "bad, slow film"]),
        ("a.csv", ",", ["a good film", "bad film", "content", "very dull"]),
        ("a.csv", ",", ["good " * 30_000 + "film", "bad film"]),
    ],
)
@pytest.mark.parametrize("is_headed", [True, False])
def test_an_unquoted_text_is_kept_whole(read, name, delimiter, texts, is_headed):
    labels = ["1", "0", "0", "1"][: len(texts)]
    rows = [*[("text", "label")] * is_headed, *zip(texts, labels, strict=True)]
    samples = read("\n".join(map(delimiter.join, rows)), name)
    assert (samples.texts, samples.labels) == ([(text,) for text in texts], labels)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "tweet\ngood, warm\nbad, slow\n", [("good, warm",), ("bad, slow",)]),
        ("a.tsv", "text\nall 1,000\nof 2,000\n", [("all 1,000",), ("of 2,000",)]),
        ("a.csv", 'text,label\n"all 1,000\nof them",1\n', [("all 1,000\nof them",)]),
        ("a.csv", "0\ngood film\n", [("good film",)]),
        ("a.txt", "text\ngood film\n", [("good film",)]),
        ("a.txt", "content\n\tgood film\t\n", [("content",), ("good film",)]),
        ("a.txt", 'text\tlabel\r\n"good\nwarm"\t1\r\nbad\t0\r\n', [("good\nwarm",), ("bad",)]),
        ("a.tsv", 'text\tlabel\n"a\tb\nc\nd"\t1\n', [("a\tb\nc\nd",)]),
        ("a.tsv", 'text1\ttext2\n"a a\tb b"\n', [('"a a', 'b b"')]),
        ("a.csv", 'text,label\n"Well, good\nfilm",1\n', [("Well, good\nfilm",)]),
        ("a.csv", "question,text,label\nis it,it is,1\n", [("is it", "it is")]),
        ("a.json", ROWS[0], [("good film",)]),
        ("a.json", '{"0": "good film"}', [("good film",)]),
        ("a.jsonl", '{"text": NaN}\n{"text": "good", "tags": ["a", "b"]}', [("good",)]),
    ],
)
def test_a_text_is_neither_split_nor_dropped(read, name, content, texts):
    assert read(content, name).texts == texts


@pytest.mark.parametrize(
    ("content", "message", "headings", "first"),
    [
        ("good, warm\nbad, slow\n", "whether its commas split", "text", "good, warm"),
        ("good film, pos\nbad film, neg\n", "whether its commas split", "text,label", "good film"),
        ("good;0,5\nbad;1,5\n", "commas or semicolons", "text;label", "good"),
        ("Great\nbad film\n", "line 1 has headings or a sample", "text", "Great"),
        ("It is a fine film.\ncontent\nbad\n", "line 2 has headings", "text", "It is a fine film."),
        ("good film,pos\nbad,neg\ndull,neg\n", "line 1 has headings", "text,label", "good film"),
    ],
)
def test_headings_settle_a_doubtful_file(read, content, message, headings, first):
    with pytest.raises(InputError, match=message):
        read(content)
    samples = read(f"{headings}\n{content}")
    assert (samples.texts[0], len(samples.texts)) == ((first,), content.count("\n"))


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("Feedback\ngood, warm\nbad, slow\n", ["good, warm", "bad, slow"]),
        ("Feedback\ngood\nbad\n", ["good", "bad"]),
        ("Feedback, Mood\ngood, pos\nbad, neg\n", ["good", "bad"]),
        ("Feedback,Mood\ngood,pos\nbad,neg\n", ["good", "bad"]),
    ],
)
def test_naming_a_heading_settles_a_doubtful_file(read, content, texts):
    with pytest.raises(InputError, match="does not show whether"):
        read(content)
    assert read(content, columns="text=Feedback").texts == [(text,) for text in texts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"good,1\nbad,0\nit is 12",1\n', "line 2 joins lines"),
        ("a.csv", 'text,label\n"good,pos\nit is 12",pos\n', "line 2 joins lines"),
        ("a.csv", 'text\n"good, warm"\n"bad" film\n', "line 3: a cell goes on after"),
        ("a.tsv", '"text"\t"label"\n"a \\"good\\" film"\t1\n', "line 2: a cell goes on after"),
        ("a.tsv", 'text\n"good\nbad"\nfine\n', "whether the quote on line 2 joins"),
        ("a.csv", "label,text\n1,good\nfilm\n0,bad\n", "line 3 has 1 column, and the table has 2"),
        ("a.txt", "My reviews\ngood\t1\nbad\t0\n", "line 1 has 1 column"),
        ("a.txt", "good\nbad\tfilm\ndull\n", "Line 2 of a.txt has a tab"),
        ("a.txt", "good film;joy\nbad film;anger\n", "a table that semicolons split"),
        ("a.tsv", "good film,1\nbad film,0\n", "a table that commas split"),
        ("a.txt", "__label__1 good film\n", "fastText"),
        ("a.csv", "title,text\nA fine old film,I liked it\n", "'title' or 'text'"),
        ("a.csv", "hypothesis,text\ngood,fine\n", "'hypothesis' or 'text'"),
        ("a.csv", "name,word,label\nAnn Lee,good,1\n", "'name' or 'word'"),
        ("a.csv", "text,truth,guess\ngood,1,NEGATIVE\n", "'truth' or 'guess'"),
        ("a.csv", "id,label\nabc,1\ndef,0\n", "no text in a.csv"),
        ("a.csv", "text,note\n,seen\n", "no text in a.csv"),
        ("a.jsonl", '{"id": "a1", "tokens": ["good", "film"]}', "a list or an object in 'tokens'"),
        ("a.jsonl", '{"by": "Ann", "tokens": ["good", "film"]}', "'by' or 'tokens'"),
        ("a.jsonl", '{"text": "good"}\n{"text": {"en": "bad"}}', "'text' or 'text.en'"),
        ("a.jsonl", '{"text": "good"}\n{"text": ["a", "b"]}', "line 2 has a list"),
        ("a.jsonl", '{"text": "good", "labels": [0, 1]}', "where the label should be"),
        ("a.json", f"{ROWS[0]}\n{ROWS[1][:-1]}", "Line 2 of a.json is not JSON"),
        ("a.json", f"[{ROWS[0]},\n", "a.json is not whole JSON"),
        ("a.json", f'{{"train": [{ROWS[0]}], "test": [{ROWS[1]}]}}', "Give one list of objects"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    "content",
    [
        '{"ids": [[1, 2]]}',
        '[{"ids": {"array": "k05V", "polygraphy_class": "ndarray"}}]',
        '[{"input_ids": {"array": "k05V',
        '{"input_ids": [[1, 2]], "note": "made up"}',
    ],
)
def test_json_of_arrays_is_left_to_their_reader(read, content):
    assert read(content, "a.json") is None
