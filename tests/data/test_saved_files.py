"""Files as spreadsheets, pandas and people save them, and files that are too large."""

import gzip
import json
import random
import tracemalloc

import numpy as np
import pandas
import pytest

import jaxoff
from jaxoff import JaxoffError
from jaxoff.data import text_files
from jaxoff.data.limits import Limits
from jaxoff.data.sources import Data
from tests.data.samples import MESSAGES, TEXTS, rows_of
from tests.tiny import case

TWO = ["One, two", "Three"]


@pytest.mark.filterwarnings("ignore:.*fewer cells")
@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.tsv",
            'id\ttext\n1\t"Open\n2\tshut"\n3\t"So," he said\n',
            ['"Open', 'shut"', '"So," he said'],
        ),
        ("a.tsv", 'id\ttext\n1\t"def f():\n\treturn 1"\n', ["def f():\n\treturn 1"]),
        ("a.csv", 'prompt,completion\nab ,"[{""value"": 3}]"\n', [("ab ", '[{"value": 3}]')]),
        ("a.tsv", 'id\ttext\n1\t"Two\nlines"\n', ["Two\nlines"]),
        ("a.tsv", "name, first, last\ttext\na, b\tOne, two\nc\tThree\n", TWO),
        ("a.csv", "id;text;price, net, in EUR\n1;One, two;3\n2;Three;4\n", TWO),
        ("a.csv", 'a;b;c,text\n1,"One, two"\n2,Three\n', TWO),
        ("a.csv", 'Reviews, as of May\n,\nid,text\n1,"One, two"\n2,Three\n', TWO),
        ("a.csv", "sep=;\nid;text\n1;One, two\n2;Three\n", TWO),
        ("a.csv", 'id, text\n1, "One, two"\n2, Three\n', TWO),
        ("a.csv", "text\nOne, two\nThree\n", TWO),
        ("a.csv", '"text"\n"One, two"\nThree\n', TWO),
        ("a.csv", 'text\n"Hi," he said\nThree\n', ['"Hi," he said', "Three"]),
        ("a.csv", 'text,label\n"One, two",1\nThree\n', TWO),
        ("a.csv", 'text,label,,\n"One, two",1,,,\ntext,label,,\nThree,0\n', TWO),
        ("a.jsonl", json.dumps([{"text": text} for text in TWO], indent=2), TWO),
        ("a.jsonl", json.dumps([{"text": text} for text in TWO]), TWO),
        ("a.jsonl", "".join(json.dumps({"text": text}, indent=2) + "\n" for text in TWO), TWO),
        ("a.jsonl", json.dumps(TWO), [tuple(TWO)]),
        ("tides.utf8", "One, two\nThree\n", ["One, two\nThree"]),
        ("train.en", "{One}, two\n", ["{One}, two"]),
        ("a.csv", "```csv\ntext\nOne, two\nThree\n```\n", TWO),
        ("a.csv.1", "text\nOne, two\nThree\n", TWO),
        ("part-0", "".join(json.dumps({"text": text}) + "\n" for text in TWO), TWO),
        ("a.jsonl", json.dumps(MESSAGES), [MESSAGES]),
        ("a.json", "".join(json.dumps({"text": text}) + "\n" for text in TWO), TWO),
    ],
)
def test_what_is_read(tmp_path, llama, name, content, expected):
    (tmp_path / name).write_text(content)
    for data in (tmp_path / name, [str(tmp_path / name)]):
        assert rows_of(llama, data) == rows_of(llama, expected)


@pytest.mark.filterwarnings("error::jaxoff.JaxoffWarning")
def test_a_list_of_texts_as_pandas_saves_it(tmp_path, llama):
    frame = pandas.DataFrame(TEXTS, index=[3, 5, 6, 9])
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "b.csv", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    for orient in ("columns", "index", "records", "split", "table"):
        frame.to_json(tmp_path / f"{orient}.json", orient=orient)
    for data in (frame, frame.to_dict("list"), *tmp_path.iterdir()):
        assert rows_of(llama, data) == rows_of(llama, TEXTS), data


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("История города очень длинная, и люди знают лишь начало.", "windows-1251"),
        ("Plain English.\n" * 9000 + "Для решения этой задачи нужна вода.", "windows-1251"),
        ("История города очень длинная, и люди знают лишь начало.", "koi8-r"),
        ("V současné době je možné použít několik řešení.", "windows-1250"),
        ("这座城市的历史可以追溯到很久以前，这个问题的主要原因是", "gb18030"),  # noqa: RUF001
    ],
    ids=lambda value: value[:12],
)
def test_another_code_page_is_refused_by_its_name(tmp_path, llama, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(JaxoffError, match=f"(?i)iconv -f {encoding} -t UTF-8"):
        rows_of(llama, tmp_path / "a.txt")


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
def test_pandas_json(tmp_path, llama, orient):
    pandas.DataFrame({"id": range(4), "text": TEXTS}).to_json(tmp_path / "a.json", orient=orient)
    assert rows_of(llama, tmp_path / "a.json") == rows_of(llama, TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.txt",
            "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
            "Git LFS pointer",
        ),
        ("a.html", "<p>Text</p>", "suffix '.html'"),
        ("a.jsonl.xz", "Packed", "suffix '.xz'"),
        ("a.txt", "An even count of bytes\0\n", "has NUL bytes"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.tsv", 'id\ttext\n1\t"Open\n2\tmiddle\nand\n3\tshut"\n', "line 2, opens a quotation"),
        ("a.csv", "id,text\n1,a\n2,One, two\n", "line 3, has 3 cells"),
        ("a.csv", 'id,text\n1,"Open\n2,b\n', "line 2, is not a row"),
        ("a.tsv", 'id\ttext\n1\t"Open\n2\tmiddle\n3\tshut"\n', "line 2, opens a quotation"),
        (
            "a.csv",
            "id,content,type\n1,A review,text\n2,Other,code\n",
            "starts with 'id,content,type'",
        ),
        ("a.csv", "text,source,target\nBest film on imdb since 2001,imdb,1\n", "--column text"),
        ("a.json", '{"data": [[1.5]], "columns": 5}', "float64 values"),
        ("a.csv", "id,body\n1,a\n", "starts with 'id,body'.*--column"),
        ("a.csv", "text,Text\nab,cd\n", "two columns named 'text'"),
        ("a.csv", "input_ids\n[5 6 7]\n", "line 2.*NumPy array was printed"),
        ("a.csv", "messages\n__import__('os').abort()\n", "where a list was expected"),
        ("a.jsonl", '{"text": "a",}\n{"text": "b"}\n', "line 1, is not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": \n]', "line 4, is not valid JSON"),
    ],
)
def test_what_is_refused(tmp_path, llama, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(JaxoffError, match=message):
        rows_of(llama, tmp_path / name)


@pytest.mark.filterwarnings("ignore:.*Latin-1")
def test_random_texts_in_every_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_SAMPLE_BYTES", 600)  # so that many are longer than the sample
    generator, path = random.Random(0), tmp_path / "a.txt"
    western, others = (
        ["the ", "café ", "“so” ", "£3, ", "{[|#$%]} ", "1234 ", "\n"],
        ["上海", "Привет ", "😀", "Ã©", "\x1b["],
    )
    for encoding in (
        "utf-8",
        "utf-8-sig",
        "utf-16",
        "utf-32",
        "cp1252",
        "utf-16-le",
        "utf-16-be",
    ) * 12:
        words = western[: 3 if encoding.endswith("e") else None] + others * (
            encoding[-1] not in "e2"
        )
        text = "plain " * generator.choice([0, 300]) + "".join(
            generator.choices(words, k=generator.choice([9, 500]))
        )
        path.write_bytes(text.encode(encoding))
        try:
            assert "".join(text_files.TextFile(path, Limits()).lines()) == text, encoding
        except JaxoffError as refusal:
            # These words make no language, and "£3" is "Ł3" in another code page.
            assert encoding == "cp1252" and "iconv -f" in str(refusal)


@pytest.mark.filterwarnings("ignore:.*Latin-1")
@pytest.mark.parametrize(
    "text",
    [
        "She said “the tide is late” and paid the £3 that the ferry costs.",
        "Le gouvernement a annoncé que les élèves iront là où ça leur plaît.",
        "El niño comió por la mañana, ¿y qué pasó después?",
        "Über allen Gipfeln ist Ruh, und die Vögel schweigen am großen Fluß.",
    ],
)
def test_western_prose_in_windows_1252_is_read(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode("cp1252"))
    assert list(text_files.TextFile(tmp_path / "a.txt", Limits()).lines()) == [text]


def test_one_column_of_a_tsv_file_may_be_quoted_and_says_so(tmp_path, llama):
    (tmp_path / "a.tsv").write_text('text\n"Open\nshut"\n')
    with pytest.warns(jaxoff.JaxoffWarning, match="line 2, opens a quotation"):
        assert rows_of(llama, tmp_path / "a.tsv") == rows_of(llama, ["Open\nshut"])


def test_a_long_text_without_any_ascii_sign(tmp_path):
    (tmp_path / "a.txt").write_text(text := "a" + "中" * 300_000, encoding="utf-8")
    assert list(text_files.TextFile(tmp_path / "a.txt", Limits()).lines()) == [text]


def test_damage_after_the_sample_is_named(tmp_path, llama):
    (tmp_path / "a.txt").write_bytes("café au lait\n".encode() * 50_000 + b"caf\xe9\n")
    with pytest.raises(JaxoffError, match="mostly UTF-8"):
        rows_of(llama, tmp_path / "a.txt")


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.json", case("a.csv", in_ci=False), "a.parquet", "a.npy.gz", "a.npy"]
)
def test_what_exceeds_the_budget_is_refused_by_its_limit(tmp_path, llama, monkeypatch, name):
    monkeypatch.setattr("jaxoff.data.limits._LEAST_BUDGET", 0)
    path, text, ids = (
        tmp_path / name,
        "".join(random.Random(0).choices("abc \n", k=2 * 10**6)),
        np.full(10**6, 5, np.uint16),
    )
    frame = pandas.DataFrame({"text": [text, text[::-1]]})
    {
        "a.jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        "a.json": lambda: frame.to_json(path),
        "a.csv": lambda: frame.to_csv(path),
        "a.parquet": lambda: frame.to_parquet(path),
        "a.npy": lambda: np.save(path, ids),
        "a.npy.gz": lambda: (
            np.save(tmp_path / "b.npy", ids),
            path.write_bytes(gzip.compress((tmp_path / "b.npy").read_bytes())),
        ),
    }[name]()
    with pytest.raises(
        JaxoffError, match="(larger than 1.0 MB|more than 250,000 tokens).* host_memory of 32.0 MB"
    ):
        jaxoff.plan(llama, jaxoff.Config(data=path, offload=jaxoff.Offload(host_memory="32MB")))
    assert len(rows_of(llama, Data(path, host_memory="200MB"), samples=1)) == 1


@pytest.mark.filterwarnings("ignore::jaxoff.JaxoffWarning")
def test_a_long_row_is_never_tokenized_whole(llama, monkeypatch):
    monkeypatch.setattr("jaxoff.data.records.MOST_CHARACTERS", 2**12)
    rows_of(llama, TEXTS)  # loads the tokenizer
    long = "word " * 2_000_000
    for row in (
        {"text": long},
        {"prompt": long, "completion": long},
        {"messages": [{"role": "user", "content": long}]},
    ):
        tracemalloc.start()
        rows = rows_of(llama, [row], samples=1)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (len(rows[0]), peak < 30_000_000) == (48, True)
