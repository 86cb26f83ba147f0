import numpy as np
import pytest

from gpucore import InvalidArgument
from gpucore.formats.text_lists import check_texts

pd, pa = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
TEXTS = ["one", "två"]


class Dataset:
    """As Hugging Face's: it has a shape, and iterates over dicts."""

    shape, column_names = (2, 1), ("body",)

    def __iter__(self):
        return ({"body": text} for text in TEXTS)


def test_collections_of_texts_are_understood():
    series = [pd.Series(TEXTS, index=["shape", "columns"], dtype=kind) for kind in (object, "string", "category")]
    arrow = [pa.array(TEXTS), pa.chunked_array([TEXTS[:1], TEXTS[1:]]), pa.array(TEXTS).dictionary_encode()]
    for texts in [TEXTS, tuple(TEXTS), iter(TEXTS), np.array(TEXTS), dict.fromkeys(TEXTS).keys(), *series, *arrow]:
        assert check_texts(texts) == TEXTS
    assert check_texts("one") == ["one"]


@pytest.mark.parametrize(
    ("texts", "advice"),
    [
        (pd.DataFrame({"body": TEXTS}), "not DataFrame; pass one column"),
        (pa.table({"body": TEXTS}), "pass one column"),
        (pa.record_batch({"body": TEXTS}), "pass one column"),
        (Dataset(), "pass one column"),
        (iter(Dataset()), "prompt 0 .* one field"),
        ({"body": TEXTS}, "values"),
        (np.array([TEXTS]), r"shape is \(1, 2\)"),
        (np.array("one"), r"shape is \(\)"),
        (b"", "decode"),
        (bytearray(), "decode"),
        (set(TEXTS), "no order"),
        (pa.array(["one", None]), "prompt 1 must be a str"),
        (pd.Series(["one", None]), "prompt 1 must be a str"),
        (7, "not int"),
    ],
)
def test_what_iterates_over_anything_else_is_refused(texts, advice):
    with pytest.raises(InvalidArgument, match=advice):
        check_texts(texts, "prompt")
