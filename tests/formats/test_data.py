"""One set of texts and one of vectors, in every format and as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpucore
from gpucore.formats.data import ReadOptions, Wanted, open_rows, read_vectors
from gpucore.formats.texts import read_texts

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

TEXTS = ["Café, tea; or milk?", 'He said "no"\nand left', "a third\ttext"]
RECORDS = [{"id": number, "body": text} for number, text in enumerate(TEXTS, 7)]
VECTORS = np.random.default_rng(0).integers(-999, 999, (6, 5)).astype(np.float32) / 64
NAMES = list("abcde")


def table(rows, separator=",", **options):
    csv.writer(out := io.StringIO(), delimiter=separator, **options).writerows(rows)
    return out.getvalue()


def written(write, *args, **keywords):
    write(out := io.BytesIO(), *args, **keywords)
    return out.getvalue()


def parquet(columns):
    return written(lambda out: pq.write_table(pa.table(columns), out, row_group_size=2))


def zipped(content, *names):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return out.getvalue()


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


ROWS = [["id", "body"], *(record.values() for record in RECORDS)]
NUMBERS = VECTORS.tolist()
TEXT_FILES = {
    "plain.csv": table(ROWS),
    "semicolons.CSV": table(ROWS, ";"),
    "quoted.csv": table(ROWS, "|", quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(ROWS, "\t"),
    "utf16.tsv": table(ROWS, "\t").encode("utf-16"),
    "utf32.csv": table(ROWS).encode("utf-32"),
    "mac.csv": table(ROWS, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "title.csv": table([["Export of notes", ""], [], *ROWS, ["", ""]]),
    "hint.csv": "sep=;\r\n" + table(ROWS, ";"),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table([ROWS[0], *ROWS[2:]]),
    "trailing.csv": table([*row, ""] for row in ROWS),
    "headless.csv": table(ROWS[1:]),
    "pandas.csv": table([["", "Text", "title"], *([n, text, "t"] for n, text in enumerate(TEXTS))]),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(TEXTS, indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"source": "notes", "data": RECORDS}, indent=1),
    "jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "table.parquet": parquet({"id": ["x", "y", "z"], "body": TEXTS, "stars": [1, 2, 3]}),
    "strings.npy": written(np.save, TEXTS),
}
VECTOR_FILES = {
    "plain.npy": written(np.save, VECTORS),
    "one.npz": written(np.savez_compressed, VECTORS),
    "bare.csv": table(NUMBERS),
    "named.tsv": table([NAMES, *NUMBERS], "\t"),
    "title.csv": table([["Vectors"], [], NAMES, *NUMBERS]),
    "pandas.csv": table([["", *range(5)], *([n, *row] for n, row in enumerate(NUMBERS))]),
    "no_index.csv": table([range(5), *NUMBERS]),
    "no_header.csv": table([n, *row] for n, row in enumerate(NUMBERS)),
    "ids.csv": table([["doc_id", *NAMES], *([n * n + 40, *row] for n, row in enumerate(NUMBERS))]),
    "r.csv": table([NAMES, *([n, *row] for n, row in enumerate(NUMBERS, 1))]),
    "commas.csv": table([NAMES, *NUMBERS], ";").replace(".", ","),
    "spaced.csv": table(NUMBERS).replace(",", ", "),
    "savetxt.txt": written(np.savetxt, VECTORS, header="made by a model"),
    "word2vec.vec": "6 5\n" + table((["word", *row] for row in NUMBERS), " "),
    "lists.csv": table([["id", "embedding"], *enumerate(NUMBERS)]),
    "lists.json": json.dumps(NUMBERS),
    "lists.jsonl": "\n".join(map(json.dumps, NUMBERS)),
    "records.jsonl": "\n".join(json.dumps({"text": "a", "vector": row}) for row in NUMBERS),
    "lists.parquet": parquet({"text": list("uvwxyz"), "embedding": NUMBERS}),
    "columns.parquet": parquet(dict(zip(NAMES, VECTORS.T, strict=True))),
}
PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
PACKERS[".zst"] = lambda content: pa.compress(content, "zstd", asbytes=True)


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(as_bytes(content))
        return tmp_path / name

    return save


@pytest.fixture
def every_way(save, monkeypatch):
    """Gives the file plain, then compressed in each way, and each of those on standard input."""

    def every_way(name, content):
        yield save(f"{name}.zip", zipped(content, name))
        for suffix, pack in PACKERS.items():
            yield save(name + suffix, packed := pack(as_bytes(content)))
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(packed)))
            if name != "strings.jsonl":  # which without its name is lines in quotes
                yield "-"

    return every_way


@pytest.mark.parametrize("name", TEXT_FILES)
def test_texts(every_way, name):
    for path in every_way(name, TEXT_FILES[name]):
        assert list(read_texts(path)) == TEXTS, path


@pytest.mark.parametrize("name", VECTOR_FILES)
def test_vectors(every_way, name):
    for path in every_way(name, VECTOR_FILES[name]):
        np.testing.assert_array_equal(read_vectors(path), VECTORS, str(path), strict=True)


@pytest.mark.parametrize(
    ("name", "content", "options", "texts"),
    [
        ("a.csv", "title,body\nx,y\n", {"field": " BODY"}, ["y"]),
        ("a.csv", "title,body\nx,y\n", {"field": "1"}, ["x"]),
        ("a.csv", "id,code\n1,0042\n", {"field": "code"}, ["0042"]),
        ("a.csv", "apple\npear\n", {"header": False}, ["apple", "pear"]),
        ("a.csv", "fruit\npear\n", {"header": True}, ["pear"]),
        ("a.csv", 'text\n""\n\nlast, unquoted\nmore, too\n', {}, ["", "last, unquoted", "more, too"]),
        ("a.csv", "My notes\n\ntext\none\n", {}, ["one"]),
        ("a.csv", "id,text\n1,\n2,b\n", {}, ["", "b"]),
        ("a.csv", "id,text\n1, indented\n2,b\n", {}, [" indented", "b"]),
        ("a.csv", 'id, text\n1, "a, b"\n', {}, ["a, b"]),
        ("a.csv", "Customer reviews\n\nbody\none\n", {}, ["one"]),
        ("a.dat", json.dumps({"text": "long " * 200_000}), {}, ["long " * 200_000]),
        ("a.csv", "sep=,\ntext\none\n", {}, ["one"]),
        ("a.csv", '# Made today\ntext\n"one, two"\n', {}, ["one, two"]),
        ("a.dat", "1\tone\n2\ttwo\n", {}, ["one", "two"]),
        ("a.dat", "1,000 came\n2,500 left\n", {}, ["1,000 came", "2,500 left"]),
        ("a.csv", "id,text\n", {}, []),
        ("a.csv", "id,text\n1," + "long " * 40_000, {}, ["long " * 40_000]),
        ("a.csv", "id,text\n1,é€\n".encode("cp1252"), {"encoding": "cp1252"}, ["é€"]),
        ("a.csv", "id,text\n1,é€\n".encode("utf-8-sig"), {"encoding": "cp1252"}, ["é€"]),
        ("a.tsv", 'id\ttext\n1\t"So" he said\n2\t"open\n3\ta 5"\n', {}, ['"So" he said', '"open', 'a 5"']),
        ("a.txt", "id\ttext\n1\ta\n".encode("utf-16"), {"field": "text"}, ["a"]),
        ("a.txt", "id,text\n1,a\n", {"lines": True}, ["id,text", "1,a"]),
        ("a.txt", "Hello, world\nGoodbye, moon\n", {}, ["Hello, world", "Goodbye, moon"]),
        ("a.txt", "[INFO] up\n[1] down\n", {}, ["[INFO] up", "[1] down"]),
        ("a.txt", "1984\n2001\n3,000\n", {}, ["1984", "2001", "3,000"]),
        ("a.txt", "PAR1 is a gene\nBZh9 is not\n", {}, ["PAR1 is a gene", "BZh9 is not"]),
        ("a.dat", "1,one\n2,two\n", {"format": "csv"}, ["one", "two"]),
        ("a.json", '{"id": [1, 2], "text": ["a", "b"]}', {}, ["a", "b"]),
        ("a.json", '[{"text": "[1, 2]"}]', {}, ["[1, 2]"]),
        ("a.json", '{"body": "a", "tags": ["b"]}', {}, ["a"]),
        ("a.npz", written(np.savez, a=VECTORS, b=TEXTS), {"field": "b"}, TEXTS),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 6 else "",
)
def test_what_a_file_gives(save, name, content, options, texts):
    assert list(read_texts(save(name, content), **options)) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "title,body\nx,y\n", "choose with --field: 'title' .* 'body'"),
        ("a.json", '[{"title": "x", "body": "y"}]', "choose with --field"),
        ("a.parquet", parquet({"title": ["x"], "body": ["y"]}), "choose with --field"),
        ("a.csv", "apple\npear\n", "line 1 .* --header or --no-header"),
        ("a.csv", "0,1,2\n5,3,8\n1,1,0\n", "line 1 .* --header or --no-header"),
        ("a.csv", "id,text\n1,a\n2,b, c\n", "line 3 .* 3 cells, not 2"),
        ("a.csv", "id,text\n1,a\nTotal\n", "line 3 .* 1 cells, not 2"),
        ("a.csv", "id,x,y\n1,.5,.1\n2,.2,.3\nTotal,.7,.4\n", "line 4 .* totals"),
        ("a.csv", "x,y,note\n.5,.1,ok\n.2,.3,ok\n", "both texts and vectors"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2 .* quote"),
        ("a.csv", "id,text\n1,é\n".encode("cp1252"), "line 2 .* not UTF-8 .* --encoding"),
        ("a.txt", "abc".encode("utf-16")[:-1], "not UTF-16"),
        ("a.txt", "id,text\n1,a\n", "starts like a table.* --field .* --lines"),
        ("a.csv", "17,.5,.1\n4,.2,.3\n90,.1,.7\n", "column '1' .* --field '2:3' to leave it out, or '1:3'"),
        ("a.csv", "x,y,kind\n.5,.1,1\n.2,.3,0\n.1,.7,1\n", "column 'kind' .* --field 'x:y'"),
        ("a.csv", ".5,.1\n.2,N/A\n.1,.7\n.3,.3\n", "line 2 .* 'N/A' is not a number"),
        ("a.csv", "x,y\n.5,.1\n.2,\n", "line 3 .* missing"),
        ("a.csv", "x;y\n1,234;5,000\n2,500;1,100\n", "line 2 .* decimals or thousands"),
        ("a.csv", table([["word", *NAMES], *(["w", *row] for row in NUMBERS)]), "--field 'word' or --field 'a:e'"),
        ("a.jsonl", "[0.5, 1]\n[0.5, 1, 2]\n", "line 2 .* 3 numbers"),
        ("a.parquet", parquet({"v": [[0.5, 1], [2, 3], [0.5]]}), "row 3 .* 1 numbers"),
        ("a.parquet", parquet({"v": [[0.5, 1], None]}), "row 2 .* missing"),
        ("a.parquet", parquet({"text": ["a", None]}), "'text' on row 2 .* must be a str"),
        ("a.parquet", TEXT_FILES["table.parquet"][:-9], "not a whole Parquet file"),
        ("a.npy", written(np.save, VECTORS) * 2, "goes on after its first array"),
        ("a.npy.gz", gzip.compress(written(np.save, VECTORS) * 2), "goes on after its first array"),
        ("a.npy", "0.5,1\n", "not a whole .npy file"),
        ("a.npz", written(np.savez, a=VECTORS, b=VECTORS), "choose with --field: a, b"),
        ("a.txt.gz", gzip.compress(b"one\ntwo\n")[:-6], "cannot be read"),
        ("a.txt.xz", lzma.compress(b"one\ntwo\n")[:-6], "cannot be read"),
        ("a.xlsx", zipped("", "xl/workbook.xml"), "save it as CSV"),
        ("a.zip", zipped("", "a.txt", "b.txt"), "holds 2 files"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_what_is_unclear_or_damaged_is_named(save, name, content, message):
    with pytest.raises(gpucore.FileFormat, match=message):  # noqa: SIM117
        with open_rows(save(name, content), ReadOptions(), Wanted.EITHER) as rows:
            list(rows)


def test_a_range_of_columns_settles_what_is_a_dimension(save):
    path = save("a.csv", "17,.5,.25\n4,2,3\n90,1,7\n")
    assert read_vectors(path, "2:").tolist() == [[0.5, 0.25], [2, 3], [1, 7]]
    assert read_vectors(path, ":2").tolist() == [[17, 0.5], [4, 2], [90, 1]]


@pytest.mark.parametrize("name", ["plain.npy", "bare.csv", "savetxt.txt", "lists.json"])
def test_vectors_are_not_texts(save, name):
    with pytest.raises(gpucore.FileFormat, match="not texts"):
        list(read_texts(save(name, VECTOR_FILES[name])))


@pytest.mark.parametrize("options", [{"encoding": "hex"}, {"format": "xml"}, {"format": "csv", "lines": True}])
def test_a_bad_option_is_named(save, options):
    with pytest.raises(gpucore.InvalidArgument):
        list(read_texts(save("a.txt", "a"), **options))


@pytest.mark.parametrize(("opening", "line"), [("", "a\n"), ("id,text\n", "1,a\n"), ("", '{"text": "a"}\n')])
def test_a_pipe_gives_texts_before_it_ends(monkeypatch, opening, line):
    source, sink = os.pipe()
    with open(source) as stdin, open(sink, "wb", buffering=0) as pipe:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdin", stdin)
        pipe.write((opening + line * 250).encode())
        assert next(read_texts("-")) == "a"


@given(st.lists(st.text('ab1 ,;|\t"\n#', min_size=1).map(lambda text: f"x{text}"), max_size=6), st.sampled_from(",;|"))
def test_whatever_the_csv_module_writes_comes_back(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(table([["id", "text"], *enumerate(texts)], separator).encode())
    assert list(read_texts(path)) == texts
