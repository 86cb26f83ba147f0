"""A retrieval assistant: it answers a question from your own documents, and names its sources.

    python assistant.py "When does the office open?"

It needs the `models` extra and no torch, and downloads about 450 MB the first time. A language model this small copies
a fact well and reasons badly, so name a larger one for real questions.
"""

import sys

from gpucore.embedding import Embedder, Reranker
from gpucore.llm import LLM
from gpucore.search import Collection

DOCUMENTS = {
    "office.md": "The office opens at eight. The wifi password for guests is sunflower42.",
    "accounts.md": "To reset your email password, call the help desk. Passwords expire every year.",
    "travel.md": "Book trains through the travel desk, and keep your receipts.",
}
question = " ".join(sys.argv[1:]) or "What is the wifi password for guests?"

embedder = Embedder.load("sentence-transformers/all-MiniLM-L6-v2")
reranker = Reranker.load("cross-encoder/ms-marco-MiniLM-L6-v2")
llm = LLM.load("HuggingFaceTB/SmolLM2-135M-Instruct", context=2048, max_sequences=1)

# Cut each document into passages, and store each passage's vector with its text.
passages = Collection(embedder.dimensions)
for name, document in DOCUMENTS.items():
    texts = [piece.text for piece in embedder.split(document, max_tokens=100)]
    keys = [f"{name}#{number}" for number in range(len(texts))]
    passages.upsert(keys, embedder.encode(texts), [{"file": name, "text": text} for text in texts])

# The search is quick but rough. The reranker reads the question beside each passage found, and chooses the best.
hits = passages.search(embedder.encode(question), k=20)
best = reranker.rank(question, [hit.metadata["text"] for hit in hits], top_k=2)

context = "\n".join(passage.text for passage in best)
messages = [
    {"role": "system", "content": "Answer in one sentence, from the context alone."},
    {"role": "user", "content": f"Context:\n{context}\n\nQuestion: {question}"},
]
print(llm.chat(messages, max_tokens=60, temperature=0).wait().text)
print("Sources:", *(hits[passage.index].metadata["file"] for passage in best))
