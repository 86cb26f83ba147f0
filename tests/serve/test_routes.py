"""Reranking, tokenising, and the ids of models."""

import contextlib
import json

import numpy as np
import pytest

from gpucore.embedding import Reranker
from gpucore.serve import Server
from support.serving import ask, connect, metric, send, until

QUERY, DOCUMENTS = "a river", ["one", "the longest river", "", "Größe", "two words"]


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking"])
def test_documents_come_best_first(server, reranker, path):
    status, reply = ask(server.port, path, {"model": "ranker", "query": QUERY, "documents": DOCUMENTS})
    wanted = [{"index": each.index, "relevance_score": each.score} for each in reranker.rank(QUERY, DOCUMENTS)]
    assert (status, reply["results"]) == (200, wanted)
    assert reply["usage"]["total_tokens"] == reranker.score_pairs([QUERY] * 5, DOCUMENTS).tokens.sum()


def test_the_best_few_with_their_texts(server, reranker):
    best, asked = reranker.rank(QUERY, DOCUMENTS, 2), {"query": QUERY, "top_n": 2}
    objects = [{"text": text} for text in DOCUMENTS]
    results = ask(server.port, "/v1/rerank", asked | {"documents": objects, "return_documents": True})[1]["results"]
    assert [result["document"] for result in results] == [{"text": each.text} for each in best]
    listed = ask(server.port, "/rerank", asked | {"texts": DOCUMENTS, "return_text": True})[1]
    assert listed == [{"index": each.index, "score": each.score, "text": each.text} for each in best]


def test_a_long_document_is_cut_on_request_but_returned_whole(server, reranker):
    long = "word " * 1000
    asked = {"query": QUERY, "documents": [long], "truncate": True, "return_documents": True}
    [result] = ask(server.port, "/v1/rerank", asked)[1]["results"]
    assert (result["relevance_score"], result["document"]["text"]) == (reranker.score(QUERY, long), long)


def test_queries_that_wait_run_together(server, reranker, hold):
    queries = ["first", "second", "third"]
    wanted = [reranker.score(query, DOCUMENTS) for query in queries]
    gate = hold(Reranker, "score_pairs")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connect(server.port)) for _ in queries]
        for count, (client, query) in enumerate(zip(clients, queries, strict=True), 1):
            send(client, "/v1/rerank", {"query": query, "documents": DOCUMENTS})
            until(lambda count=count: gate.calls and metric(server.port, "gpucore_queued") == count)
        gate.open()
        for client, scores in zip(clients, wanted, strict=True):
            got = {each["index"]: each["relevance_score"] for each in json.load(client.getresponse())["results"]}
            np.testing.assert_allclose([got[index] for index in range(5)], scores, atol=1e-5)
    assert [len(call[1]) for call in gate.calls] == [5, 10]


@pytest.mark.parametrize(
    ("field", "options", "add_special", "parse_special"),
    [
        ("content", {}, False, True),
        ("content", {"add_special": True, "parse_special": False}, True, False),
        ("prompt", {}, True, True),
        ("prompt", {"add_special_tokens": False}, False, True),
    ],
)
def test_tokenize(server, llm, field, options, add_special, parse_special):
    text = "Größe<|im_end|>"
    ids = llm.tokenizer.encode(text, add_special, parse_special)
    reply = ask(server.port, "/tokenize", {field: text, **options})[1]
    assert reply == {"tokens": ids, "count": len(ids), "max_model_len": 512}
    assert ask(server.port, "/detokenize", {"tokens": ids})[1]["content"] == "<s>" * add_special + text


def test_pieces_join_into_the_text(server):
    tokens = ask(server.port, "/tokenize", {"content": "to 東京", "with_pieces": True})[1]["tokens"]
    pieces = [token["piece"].encode() if isinstance(token["piece"], str) else bytes(token["piece"]) for token in tokens]
    assert b"".join(pieces).decode().strip() == "to 東京"


def test_a_model_answers_to_its_aliases_and_its_own_name(start):
    port = start(aliases=["gpt-4o", "default"], embedder_aliases="text-embedding-3-small")
    assert [card["id"] for card in ask(port, "/v1/models")[1]["data"]] == [
        "gpt-4o",
        "default",
        "text-embedding-3-small",
    ]
    for name in ("gpt-4o", "default", "tiny"):
        assert ask(port, "/v1/completions", {"model": name, "prompt": "a", "max_tokens": 1})[1]["model"] == "gpt-4o"
    assert ask(port, "/v1/embeddings", {"model": "text-embedding-3-small", "input": "a"})[0] == 200
    assert ask(port, "/v1/embeddings", {"model": "gpt-4o", "input": "a"})[0] == 404


def test_aliases_go_to_a_lone_reranker(reranker):
    with Server(port=0, aliases="best").running(reranker=reranker) as server:
        assert server.models == ("best",)
        assert ask(server.port, "/health")[1]["models"][0]["resident"]
