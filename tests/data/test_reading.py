import csv
import gzip
import io
import itertools
import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

import jaxoff
from tests.data.samples import MESSAGES, TEXTS, rows_of
from tests.tiny import BOS, PAD, TOKENS, VOCABULARY, quantized


def table(delimiter, header="text"):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(
        [["id", header], *enumerate(TEXTS)]
    )
    return file.getvalue()


CLEAN = {
    ".txt": "\n".join(TEXTS) + "\n",
    ".jsonl": "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS),
    ".json": json.dumps([{"Text": text} for text in TEXTS], indent=1, ensure_ascii=False),
    ".csv": table(",", "Text"),
    ".tsv": table("\t"),
}
VARIANTS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without bom": lambda text: text.encode("utf-16-be"),
    "latin-1": lambda text: text.encode("latin-1"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.filterwarnings("ignore:.*Latin-1")
@pytest.mark.parametrize("suffix", CLEAN)
def test_every_spelling_of_a_file_gives_the_clean_tokens(tmp_path, llama, suffix):
    expected = rows_of(llama, ["\n".join(TEXTS)] if suffix == ".txt" else TEXTS)
    for variant, encode in VARIANTS.items():
        path = tmp_path / f"data{suffix}{'.gz' if variant == 'gzip' else ''}"
        path.write_bytes(encode(CLEAN[suffix]))
        assert rows_of(llama, str(path)) == expected, variant


@pytest.mark.parametrize("delimiter", ";\t")
def test_a_csv_file_with_another_separator(tmp_path, llama, delimiter):
    (tmp_path / "data.csv").write_text(table(delimiter), encoding="utf-8")
    assert rows_of(llama, tmp_path / "data.csv") == rows_of(llama, TEXTS)


def test_other_holders_of_text(tmp_path, llama):
    import datasets

    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), tmp_path / "data.parquet")
    (tmp_path / "half.json").write_text(json.dumps(TEXTS[:2]))
    data_set = datasets.Dataset.from_dict({"text": TEXTS})
    holders = [
        tmp_path / "data.parquet",
        iter(TEXTS),
        {"text": TEXTS},
        np.array(TEXTS),
        data_set,
        data_set.to_pandas(),
    ]
    holders += [torch.utils.data.DataLoader(TEXTS, batch_size=size) for size in (1, 2, 3)]
    for data in (*holders, [str(tmp_path / "half.json"), "", *TEXTS[2:]]):
        assert rows_of(llama, data) == rows_of(llama, TEXTS)


def test_a_hub_data_set_is_streamed(llama, monkeypatch):
    import datasets

    def load_dataset(*names, split, streaming):
        assert (names, split, streaming) == (("owner/corpus", "en"), "validation", True)
        return datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert rows_of(llama, "owner/corpus:en:validation") == rows_of(llama, TEXTS)


def test_token_ids_stand_as_they_are(tmp_path, llama):
    np.save(tmp_path / "ids.npy", TOKENS.astype(np.uint16))
    rows = [
        {"input_ids": [0, *row], "attention_mask": [0] + [1] * len(row)} for row in TOKENS.tolist()
    ]
    batches = iter(np.split(TOKENS, 4))
    for data in (
        TOKENS,
        tmp_path / "ids.npy",
        TOKENS.tolist(),
        torch.tensor(TOKENS),
        {"input_ids": TOKENS},
        rows,
        batches,
    ):
        assert rows_of(llama, data) == TOKENS.tolist()
    assert rows_of(llama, TOKENS.ravel(), seq_len=24) == TOKENS.tolist()
    assert rows_of(llama, TOKENS.reshape(1, -1), seq_len=24) == TOKENS.tolist()
    drawn = rows_of(llama, TOKENS, samples=3)
    assert len(drawn) == 3
    assert all(row in TOKENS.tolist() for row in drawn)
    assert drawn != rows_of(llama, TOKENS, samples=3, seed=1)


def test_labels_say_what_is_predicted(llama, folder_of):
    row = {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}
    assert (rows_of(llama, [row]), rows_of(llama, [row], column="labels")) == (
        [[5, 6, 7, 8]],
        [[7, 8]],
    )
    t5, row = jaxoff.load(folder_of("t5")), row | {"labels": [50, 51, -100]}
    assert (rows_of(t5, [row]), rows_of(t5, [row], column="labels")) == ([[5, 6, 7, 8]], [[50, 51]])
    with pytest.raises(jaxoff.JaxoffError, match="labels must be"):
        rows_of(llama, [row])


def test_a_tsv_file_that_quotes_nothing(tmp_path, llama):
    (tmp_path / "data.tsv").write_text('id\ttext\n1\t"Hi," he said.\n')
    assert rows_of(llama, tmp_path / "data.tsv") == rows_of(llama, ['"Hi," he said.'])


def test_short_samples_of_mixed_length_are_all_used(llama):
    assert sorted(rows_of(llama, TEXTS)) == sorted(llama.tokenizer(TEXTS).input_ids)


def test_a_draw_is_seeded_and_fills_its_windows(llama):
    text = [" ".join(map(str, range(5000)))]
    rows = rows_of(llama, text, samples=8)
    assert rows == rows_of(llama, text, samples=8) != rows_of(llama, text, samples=8, seed=1)
    assert [(row[0], len(row)) for row in rows] == [(BOS, 48)] * 8


def test_an_endless_source(llama):
    assert len(rows_of(llama, itertools.cycle(TEXTS), samples=5)) == 5


def test_a_chat_has_the_bos_that_its_template_writes(llama):
    expected = [llama.tokenizer("[user]Hi[bot]Yes").input_ids]
    assert rows_of(llama, [{"messages": MESSAGES}]) == rows_of(llama, [MESSAGES]) == expected
    llama.tokenizer.chat_template = llama.tokenizer.chat_template.replace("{{ bos_token }}", "")
    assert rows_of(llama, [MESSAGES]) == [llama.tokenizer.apply_chat_template(MESSAGES).input_ids]


def test_t5_takes_pairs_and_cuts_plain_text(folder_of):
    t5 = jaxoff.load(folder_of("t5"))
    ab, cde = t5.tokenizer(["ab", "cde"]).input_ids
    pair = [{"source": "ab", "target": "cde"}]
    assert rows_of(t5, pair) == rows_of(t5, ["abcde"]) == [ab]
    assert rows_of(t5, pair, column="labels") == [cde]
    assert rows_of(t5, pair, column="decoder_input_ids") == [[PAD, *cde[:-1]]]
    assert rows_of(t5, ["abcde"], column="labels") == [cde[:-1]]


@pytest.mark.parametrize("line", ["word " * 20 + "\n", "word"], ids=["lines", "one line"])
def test_a_large_file_is_read_in_bounded_memory(tmp_path, llama, line):
    (tmp_path / "large.txt").write_text(line * (20_000_000 // len(line)))
    rows_of(llama, TEXTS)  # loads the tokenizer
    tracemalloc.start()
    rows = rows_of(llama, tmp_path / "large.txt", samples=128)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(rows) == 128
    assert peak < 4_000_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.txt", b"", "is empty"),
        ("data.txt", b"\n \n", "is empty"),
        ("data.txt", b"\x7fELF\0\0\1\2" * 9, "not a text file"),
        ("data.txt", "ééé".encode() + b"\xc3", "mostly UTF-8"),
        ("data.txt.gz", gzip.compress(b"some text " * 99, mtime=0)[:-9], "cannot be read"),
        ("data.jsonl", b'{"text": "ab"}\n{"text": ', "line 2, is not valid JSON"),
        ("data.jsonl", b'{"body": "ab"}', r"columns \['body'\]"),
        ("data.jsonl", b'{"text": 5}', "int under 'text'"),
        ("data.jsonl", b'{"messages": ["hi"]}', "'role' and 'content'"),
        ("data.csv", b"id,text\n1,a,b\n", "line 2"),
        ("data.parquet", b"PAR1", "not a whole Parquet"),
        ("data.npy", b"text", "not a whole .npy"),
        ("data.pdf", b"%PDF", "suffix '.pdf'"),
    ],
)
def test_bad_files(tmp_path, llama, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jaxoff.JaxoffError, match=message):
        rows_of(llama, tmp_path / name)


def test_arrays_of_objects_are_never_unpickled(tmp_path, llama):
    np.save(tmp_path / "data.npy", np.array([[1, 2], [3]], object))
    with pytest.raises(jaxoff.JaxoffError, match="file of numbers"):
        rows_of(llama, tmp_path / "data.npy")


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ([[1, VOCABULARY]], {}, "token id 128"),
        ([[1, -1]], {}, "token id -1"),
        (np.array([[1, 2**32 + 5]]), {}, "token id 4294967301"),
        (np.ones((2, 8)), {}, "float64"),
        (np.ones((2, 65), int), {}, "64 positions"),
        (TEXTS, {"seq_len": 65}, "64 positions"),
        ("missing.txt", {}, "does not exist"),
        (["missing.txt"], {}, "does not exist"),
        ("Just a sentence", {}, "put it in a list"),
        (7, {}, "data is a int"),
    ],
)
def test_bad_data_is_refused_before_any_work(llama, data, settings, message):
    events = []
    with pytest.raises(jaxoff.JaxoffError, match=message):
        quantized(llama, data=data, on_event=events.append, **settings)
    assert all(str(event).startswith("Device: ") for event in events)
