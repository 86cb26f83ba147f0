"""The same scores as sentence-transformers' CrossEncoder, and what `Reranker` does beyond it."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import gpucore
from gpucore.embedding import Reranker
from gpucore.embedding.golden import TEXTS
from support.encoder_models import edit_json, load_real, make_reranker, paragraphs, write_json, write_model

REAL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERIES = ["", "which method is called?", "a [SEP] b", TEXTS[-2]]
PAIRS = list(itertools.product(QUERIES, [*TEXTS, "a " * 21, "a " * 22, "a " * 23, "b " * 1200]))


def peer(model):
    return pytest.importorskip("sentence_transformers").CrossEncoder(str(model), device="cpu")


def assert_same(model):
    ours = Reranker.load(model, "cpu").score_pairs(*zip(*PAIRS, strict=True)).scores
    np.testing.assert_allclose(ours, peer(model).predict(PAIRS), atol=5e-5, strict=True)
    assert ours.std() > 0.01


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = make_reranker(write_model(tmp_path_factory.mktemp("reranker")))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.fixture(scope="module")
def reranker(saved):
    return Reranker.load(saved, "cpu")


@pytest.mark.parametrize(
    ("family", "tokenizer", "labels"),
    [
        ("bert", "BertTokenizer", 1),
        ("bert", "PreTrainedTokenizerFast", 3),  # which gives no token types
        pytest.param("distilbert", "DistilBertTokenizer", 2, marks=pytest.mark.slow),
        ("xlm-roberta", "PreTrainedTokenizerFast", 1),
        pytest.param("mpnet", "MPNetTokenizer", 1, marks=pytest.mark.slow),
    ],
)
def test_families(tmp_path, family, tokenizer, labels):
    make_reranker(write_model(tmp_path, family), labels)
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "mask")}
    edit_json(
        tmp_path / "tokenizer_config.json", tokenizer_class=tokenizer, bos_token="[CLS]", eos_token="[SEP]", **roles
    )
    assert_same(tmp_path)


def with_template(folder, parts):
    """Each part is a token or a text's name, and its type."""
    pair = [{"Sequence" if len(name) == 1 else "SpecialToken": {"id": name, "type_id": kind}} for name, kind in parts]
    special = {name: {"id": name, "ids": [at], "tokens": [name]} for name, at in {"[CLS]": 2, "[SEP]": 3}.items()}
    single = [{"SpecialToken": {"id": "[CLS]", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    template = {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
    edit_json(folder / "tokenizer.json", post_processor=template)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", model_input_names=names)
    return folder


def test_a_tokenizers_own_template(folder):
    assert_same(with_template(folder, [("[CLS]", 0), ("A", 0), ("[SEP]", 0), ("[CLS]", 1), ("B", 1), ("[SEP]", 1)]))
    with pytest.raises(gpucore.UnsupportedModel, match="lays out a pair"):
        Reranker.load(with_template(folder, [("B", 0), ("[SEP]", 0), ("A", 1)]), "cpu")


@pytest.mark.slow
def test_each_place_that_names_the_activation(folder, tmp_path):
    edit_json(folder / "config.json", sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    assert_same(folder)
    edit_json(folder / "config.json", sentence_transformers={"activation_fn": "torch.nn.Tanh"})
    assert_same(folder)
    peer(folder).save(str(saved := tmp_path / "saved"), create_model_card=False)
    settings = {"activation_fn": "torch.nn.Sigmoid", "prompts": {"find": "find this: "}, "default_prompt_name": "find"}
    edit_json(saved / "config_sentence_transformers.json", **settings)
    assert_same(saved)


@cache
def real_scores():
    return peer(REAL).predict([(QUERIES[1], text) for text in paragraphs()[:8]])


def test_a_real_model(device):
    with load_real(Reranker, REAL, device, dtype="float32") as reranker:
        np.testing.assert_allclose(reranker.score(QUERIES[1], paragraphs()[:8]), real_scores(), atol=5e-3)


@pytest.mark.slow
def test_xlm_robertas_tokenizer(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base", model_max_length=49)
    make_reranker(write_model(tmp_path, "xlm-roberta", words=len(tokenizer)))
    tokenizer.save_pretrained(tmp_path)
    assert_same(tmp_path)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float16", 2e-2)])
def test_on_a_device(saved, reranker, device, dtype, tolerance):
    with Reranker.load(saved, device, dtype=dtype) as there:
        np.testing.assert_allclose(there.score(QUERIES[1], TEXTS), reranker.score(QUERIES[1], TEXTS), atol=tolerance)


def test_float32_stays_off_tensor_cores(saved, reranker, monkeypatch):
    device, supports = reranker.device, type(reranker.device).supports
    monkeypatch.setattr(
        type(device), "supports", lambda it, what: what == gpucore.Feature.TENSOR_CORES or supports(it, what)
    )
    exact = Reranker.load(saved, device, dtype="float32")
    assert exact._runner.model.layers[0].mixer.qkv.weights[0].layout == gpucore.ops.PLAIN
    np.testing.assert_allclose(exact.score("why?", TEXTS), reranker.score("why?", TEXTS), atol=1e-5)


def test_rank(reranker):
    documents = [*TEXTS, TEXTS[1]]
    scores, ranked = reranker.score("why?", documents), reranker.rank("why?", iter(documents))
    assert [each.score for each in ranked] == sorted(scores, reverse=True)
    assert all((each.score, each.text) == (scores[each.index], documents[each.index]) for each in ranked)
    assert reranker.rank("why?", documents, 2) == ranked[:2]
    assert reranker.score("why?", TEXTS[1]) == pytest.approx(scores[1], abs=1e-6)
    assert (reranker.rank("why?", []), reranker.score("why?", []).shape) == ([], (0,))


def test_token_counts_and_a_lower_limit(saved):
    reranker, batches = Reranker.load(saved, "cpu", max_tokens=10, batch_tokens=20), []
    result = reranker.score_pairs(["a b"] * 3, ["c", "c " * 5, "c " * 6], progress=batches.append)
    assert (result.tokens.tolist(), result.truncated.tolist(), batches) == ([6, 10, 10], [False, False, True], [2, 1])


def test_threads_and_many_documents(reranker):
    documents = paragraphs()[:300]
    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(lambda query: reranker.score(query, documents), QUERIES[:3]))
    for query, scores in zip(QUERIES, together, strict=False):
        np.testing.assert_allclose(scores[::60], [reranker.score(query, text) for text in documents[::60]], atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda it: it.score(["a"], ["b"]), "the query must be a str"),
        (lambda it: it.score("a", [("a", "b")]), "document 0 must be a str"),
        (lambda it: it.rank("a", ["b"], -1), "top_k"),
        (lambda it: it.score_pairs(["a"], ["b", "c"]), "each document needs its query"),
        (lambda it: setattr(it, "max_tokens", 3), "from 4 to 80"),
    ],
)
def test_bad_arguments(reranker, call, message):
    with pytest.raises(gpucore.InvalidArgument, match=message):
        call(reranker)


def test_a_classifier_cannot_rank(tmp_path):
    with pytest.raises(gpucore.InvalidArgument, match="3 scores"):
        Reranker.load(make_reranker(write_model(tmp_path), 3), "cpu").rank("a", ["b"])


def test_what_is_no_cross_encoder_is_refused(tiny, folder):
    with pytest.raises(gpucore.UnsupportedModel, match="Embedder"):
        Reranker.load(tiny, "cpu")
    config = json.loads((folder / "config.json").read_text())
    for change, message in [
        ({"architectures": ["BertForMaskedLM"]}, "BertForMaskedLM"),
        ({"sbert_ce_default_activation_function": "os.system"}, "os.system"),
    ]:
        write_json(folder / "config.json", config | change)
        with pytest.raises(gpucore.UnsupportedModel, match=message):
            Reranker.load(folder, "cpu")
