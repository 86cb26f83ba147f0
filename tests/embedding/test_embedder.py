import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpucore
from gpucore.embedding import Embedder, tokens
from gpucore.embedding.golden import TEXTS, reference
from gpucore.embedding.tokens import Tokens, batches
from gpucore.formats.encoder import Encoder
from support.encoder_models import cosines, edit_json, edit_tensors, paragraphs, write_json, write_model

MANY = [f"{index} {text[: index % 7 * 20]}" for index, text in enumerate(paragraphs()[:600])]


@pytest.fixture(scope="module")
def embedder(tiny):
    return Embedder.load(tiny, "cpu")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {}),
        ("mpnet", {"pooling": "max", "head": (), "dtype": "float16"}),
        ("distilbert", {"pooling": "cls", "head": (32, "Normalize"), "dtype": "bfloat16"}),
    ],
)
def test_each_device_matches_the_definitions(device, tmp_path, family, options):
    write_model(tmp_path, family, **options)
    embedder, wanted = Embedder.load(tmp_path, device), reference(tmp_path, TEXTS)
    vectors = embedder.encode(TEXTS)
    assert vectors.dtype == np.float32
    assert cosines(vectors, wanted).min() >= 0.9999
    assert cosines([embedder.encode(text) for text in TEXTS], wanted).min() >= 0.9999
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), np.linalg.norm(wanted, axis=1), rtol=2e-3)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_many_batches_keep_the_order(device, tiny, dtype):
    done = []
    result = Embedder.load(tiny, device, dtype=dtype, batch_tokens=300).embed(iter(MANY), progress=done.append)
    assert cosines(result.vectors[::13], reference(tiny, MANY[::13])).min() >= 0.9999
    assert len(done) > 10
    assert sum(done) == len(MANY)


def test_shapes(embedder):
    assert embedder.encode("one").shape == (embedder.dimensions,) == (64,)
    assert embedder.encode([]).shape == (0, 64)
    assert embedder.encode(np.array(["a", "b"])).shape == (2, 64)
    assert embedder.encode([""] * 1000).shape == (1000, 64)


def test_the_limit_is_the_models_and_not_the_tokenizer_files(embedder):
    result = embedder.embed(["a " * count for count in (0, 20, 46, 47, 100_000)])
    assert embedder.max_tokens == 48
    assert result.tokens.tolist() == [2, 22, 48, 48, 48]
    assert result.truncated.tolist() == [False, False, False, True, True]
    np.testing.assert_allclose(result.vectors[2:], result.vectors[[2, 2, 2]], atol=1e-6)


def test_a_long_text_of_few_tokens_is_read_to_its_end(embedder):
    np.testing.assert_allclose(embedder.encode(f"a{' ' * 9000}b{' ' * 9000}c"), embedder.encode("a b c"), atol=1e-6)


def test_max_tokens_can_be_set(device, model):
    text, embedder = "a b c " * 40, Embedder.load(model, device, batch_tokens=48)
    for limit in (32, 80, 3):
        embedder.max_tokens = limit
        edit_json(model / "sentence_bert_config.json", max_seq_length=limit)
        result, wanted = embedder.embed(text), Embedder.load(model, "cpu")
        assert result.tokens[0] == embedder.max_tokens == limit
        assert cosines(result.vectors, wanted.encode([text])) >= 0.9999
        assert embedder.fingerprint == wanted.fingerprint
    for limit in (2, 81, "32", 32.0, None):
        with pytest.raises(gpucore.InvalidArgument, match="from 3 to 80"):
            embedder.max_tokens = limit


def test_other_assignments_work_or_raise(tiny):
    embedder = Embedder.load(tiny, "cpu")
    for name in ("dimensions", "normalized", "device", "dtype", "fingerprint", "load_seconds", "max_seq_length"):
        with pytest.raises(AttributeError, match=name):
            setattr(embedder, name, 1)
    embedder.prompts = {"query": "find: "}
    embedder.prompts["passage"] = "text: "
    for name, whole in [("query", "find: x"), ("passage", "text: x")]:
        np.testing.assert_array_equal(embedder.encode("x", prompt_name=name), embedder.encode(whole))


def test_a_table_is_refused(embedder):
    with pytest.raises(gpucore.InvalidArgument, match="one column"):
        embedder.encode(pytest.importorskip("pandas").DataFrame({"body": ["a", "b"]}))


def test_long_texts_reach_the_tokenizer_cut_or_a_few_at_a_time(embedder, monkeypatch):
    sizes, encode = [], Encoder.encode_packed
    wanted = embedder.encode(["a " * 50, "東" * 50, "b"] * 4)
    monkeypatch.setattr(tokens, "_CHARACTERS", 2000)
    monkeypatch.setattr(Encoder, "encode_packed", lambda it, some: sizes.append(len("".join(some))) or encode(it, some))
    np.testing.assert_array_equal(embedder.encode(["a\n" * 50_000, "東" * 2000, "b"] * 4), wanted)
    assert max(sizes) < 4000


def test_a_progress_callback_that_uses_the_model_does_not_hang(tiny):
    embedder = Embedder.load(tiny, "cpu")
    with pytest.raises(gpucore.InvalidArgument, match="progress"):
        embedder.embed(["a"], progress=lambda _: embedder.encode("b"))
    assert embedder.embed(MANY, progress=lambda _: embedder.close()).vectors.shape == (600, 64)


def test_prompts(model, embedder):
    with pytest.raises(gpucore.InvalidArgument, match="no named prompts"):
        embedder.encode("x", prompt_name="query")
    prompts = {"query": "find: ", "passage": "text: "}
    write_json(model / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": "passage"})
    prompted = Embedder.load(model, "cpu")
    for options, whole in [({}, "text: x"), ({"prompt_name": "query"}, "find: x"), ({"prompt": ""}, "x")]:
        np.testing.assert_array_equal(prompted.encode("x", **options), embedder.encode(whole))
    with pytest.raises(gpucore.InvalidArgument, match="did you mean 'query'"):
        prompted.encode("x", prompt_name="querry")


@pytest.mark.parametrize(
    ("texts", "message"),
    [(None, "NoneType"), (b"x", "bytes"), (["a", 3], "text 1 must be a str"), ([*MANY, "\ud800"], "text 600 is not")],
)
def test_what_is_not_text_is_named(embedder, texts, message):
    with pytest.raises(gpucore.InvalidArgument, match=message):
        embedder.encode(texts)


def test_threads_share_a_model(device, tiny):
    embedder, groups = Embedder.load(tiny, device), [MANY[start : start + start % 5 + 1] for start in range(40)]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(embedder.encode, groups))
    for group, vectors in zip(groups, together, strict=True):
        np.testing.assert_array_equal(vectors, embedder.encode(group))


def test_an_interrupted_call_leaves_the_model_usable(device, tiny):
    def interrupt(_):
        raise KeyboardInterrupt

    embedder = Embedder.load(tiny, device, batch_tokens=64)
    before = embedder.encode(TEXTS)
    with pytest.raises(KeyboardInterrupt):
        embedder.embed(MANY, progress=interrupt)
    np.testing.assert_array_equal(embedder.encode(TEXTS), before)


def test_a_failed_call_leaves_no_threads_while_its_error_is_kept(embedder):
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError) as kept:
        embedder.embed(MANY * 20, progress=lambda _: 1 / 0)
    assert kept.tb and not [thread for thread in set(threading.enumerate()) - before if "tokenize" in thread.name]


def test_output_that_is_not_finite_raises_and_the_next_call_works(device, model):
    words = np.random.default_rng(0).standard_normal((600, 64), np.float32)
    words[30] = np.nan  # "z"
    edit_tensors(model, {"embeddings.word_embeddings.weight": words})
    edit_json(model / "1_Pooling/config.json", pooling_mode="max")
    embedder = Embedder.load(model, device)
    with pytest.raises(gpucore.InferenceFailed, match="not finite"):
        embedder.encode("a b c d e z")
    assert np.isfinite(embedder.encode("a")).all()


def test_memory_does_not_grow_with_the_texts(embedder):
    embedder.encode(texts := MANY[:100] * 200)
    used = embedder.device.memory().used
    tracemalloc.start()
    result = embedder.encode(texts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - result.nbytes < 4 << 20
    assert embedder.device.memory().used <= used


def test_models_share_a_budget_and_give_their_memory_back(device, tiny, used):
    first = Embedder.load(tiny, device, batch_tokens=64)
    assert used() >= first.nbytes > 0
    device.set_budget(device.memory().used + used() * 3 // 2)
    with Embedder.load(tiny, device, batch_tokens=64) as second:
        np.testing.assert_array_equal(first.encode("x"), second.encode("x"))
        before = used()
        with pytest.raises(gpucore.BudgetExceeded) as kept:
            Embedder.load(tiny, device, batch_tokens=64)
        assert used() == before, kept
    with pytest.raises(gpucore.NotInitialized, match="closed"):
        second.encode("x")
    del first
    assert used() == 0


def test_a_tight_budget_shrinks_the_batch(device, tiny):
    device.set_budget(device.memory().used + (3 << 20))
    assert Embedder.load(tiny, device).encode(MANY).shape == (600, 64)


def test_whatever_loads_runs_full_batches_in_the_memory_that_is_left(device, tmp_path):
    write_model(tmp_path, head=(32, "Normalize"))
    texts = ["a " * 99] * 12 + [""] * 70 + MANY[:20]
    wanted, loaded = reference(tmp_path, texts), []
    gc.collect()
    base = device.memory().used
    for room in [*range(300_000, 700_000, 40_000), 1 << 20, 4 << 20]:
        try:
            device.set_budget(base + room)
            with Embedder.load(tmp_path, device) as embedder:
                loaded.append(room)
                device.set_budget(device.memory().used)  # as if another model took the rest
                assert cosines(embedder.encode(texts), wanted).min() >= 0.9999
        except gpucore.BudgetExceeded:
            assert not loaded
        finally:
            device.set_budget(None)
    assert 300_000 < loaded[0] <= 1 << 20


def test_a_nearly_full_device_runs_a_full_batch(mock, tiny):
    loaded = []
    for mock.capacity in range(400_000, 720_000, 20_000):
        try:
            with Embedder.load(tiny, mock) as embedder:
                loaded.append(mock.capacity)
                assert embedder.embed(["a " * 99] * 5).tokens.tolist() == [48] * 5
        except gpucore.OutOfMemory:
            assert not loaded
        mock.release_cached()
    assert 400_000 < loaded[0] < 700_000


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=9), max_size=5), st.integers(5, 30), st.integers(1, 9))
def test_batches_keep_every_token_in_order(runs, max_tokens, max_texts):
    given = [
        Tokens(np.arange(sum(counts)), np.array(counts), np.array(counts) > 8, np.array(counts) // 2) for counts in runs
    ]
    made = list(batches(given, max_tokens, max_texts))
    assert all(len(b.ids) == b.counts.sum() and 0 < len(b.counts) <= max_texts for b in made)
    assert all(len(b.ids) <= max_tokens or len(b.counts) == 1 for b in made)
    for ours, theirs in zip(zip(*made, strict=True), zip(*given, strict=True), strict=True):
        np.testing.assert_array_equal(np.concatenate(ours), np.concatenate(theirs))


def test_fewer_dimensions(embedder, tmp_path):
    whole, short = embedder.encode(["a b", "c"]), embedder.encode(["a b", "c"], dimensions=16)
    np.testing.assert_allclose(short, whole[:, :16] / np.linalg.norm(whole[:, :16], axis=1, keepdims=True), atol=1e-6)
    np.testing.assert_array_equal(embedder.shorten(whole, 16), short, strict=True)
    plain = Embedder.load(write_model(tmp_path, head=()), "cpu")
    np.testing.assert_array_equal(plain.encode("a b", dimensions=16), plain.encode("a b")[:16])
    for bad in (0, 65, 1.5, True, "8"):
        with pytest.raises(gpucore.InvalidArgument, match="from 1 to 64"):
            embedder.encode("a", dimensions=bad)
