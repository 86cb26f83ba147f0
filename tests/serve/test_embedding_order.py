import numpy as np

from gpucore.embedding import Embedder
from support.serving import ask


def test_smaller_requests_are_answered_while_a_long_one_is_under_way(start, embedder, monkeypatch):
    def embed(self, texts, progress):
        def midway(count):
            if len(texts) == 2000 and not replies:
                replies.extend(ask(port, "/v1/embeddings", {"input": ["a"] * size}) for size in (1, 5, 400))
            progress(count)

        return real(self, texts, progress=midway)

    texts, port, replies, real = [f"text {index}" for index in range(2000)], start(), [], Embedder.embed
    wanted = embedder.encode(texts)
    monkeypatch.setattr(Embedder, "embed", embed)
    status, reply = ask(port, "/v1/embeddings", {"input": texts})
    assert [(status, len(reply["data"])) for status, reply in replies] == [(200, 1), (200, 5), (200, 400)]
    assert status == 200
    np.testing.assert_array_equal(np.float32([row["embedding"] for row in reply["data"]]), wanted)
