import pytest

import gpucore
from gpucore.formats.texts import grouped, read_texts


@pytest.fixture
def read(tmp_path):
    def read(content, name="texts.txt", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_texts(tmp_path / name, **options))

    return read


@pytest.mark.parametrize(
    "content", ["a\né\n", "a\r\r\né\r\r\n", "\ufeffa\n\ufeffé\n", "a\r\né", "a\ré\r", "\ufeffa\né\n", "a\né\n\n  \n"]
)
def test_lines_as_people_save_them(read, content):
    assert read(content) == ["a", "é"]


def test_text_n_is_line_n(read):
    assert read("\na\n \nb\u2028c\x0cd\n{e\n") == ["", "a", "", "b\u2028c\x0cd", "{e"]
    assert read("one\rstill one\ntwo\n") == ["one\rstill one", "two"]
    assert read("") == read("\n\n") == []


@pytest.mark.parametrize("name", ["texts.jsonl", "TEXTS.NDJSON", "texts.txt"])
def test_json_lines(read, name):
    assert read('\ufeff\r\n{"text": "a\\nb", "id": 1}\r\n\r\n{"Text": ""}', name) == ["a\nb", ""]


def test_a_field_or_whole_lines_can_be_chosen(read):
    assert read('{"text": "a", "title": "b"}', field="title") == ["b"]
    assert read('{"text": "a"}', "texts.jsonl", lines=True) == ['{"text": "a"}']
    with pytest.raises(gpucore.InvalidArgument):
        read("a", field="title", lines=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n\n{"txet": "b"}', "line 3 .* no field 'text'.*txet"),
        ('{"text": "a"}\n{"text": "b', "line 2 .* not JSON"),
        ('{"text": null}', "'text' on line 1 .* must be a str"),
        ('{"text": "\\ud800"}', "line 1 .* lone surrogate"),
        ('{"Text": "a", "TEXT": "b"}', "no field 'text'"),
        ('{"text": "a"}\n["b"]', "line 2 .* not a JSON object"),
        ("[" * 100_000, "line 1 .* not JSON"),
        ('{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "line 2 .* not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "not UTF-8"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named(read, content, message):
    with pytest.raises(gpucore.FileFormat, match=message):
        read(content, "texts.jsonl")


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(gpucore.FileFormat, match="cannot be read"):
            list(read_texts(path))


def test_groups_end_at_a_count_or_a_size():
    assert list(grouped(["a", "", "b", "long", "c", "dd", "e"], 3, 3)) == [["a", "", "b"], ["long"], ["c", "dd"], ["e"]]
