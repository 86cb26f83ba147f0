"""Models on the CPU, each as a ratio to a peer whose runs alternate with ours. The best run of each counts.

GPUCORE_TEST_MODELS names a folder with smollm2-{q4_0,q4_k_m,q8_0}.gguf, quantised from a file by `write_transformers`.
Without it, the models have the same shapes and random weights. If it also has granite-q8_0.gguf, which llama.cpp's
converter makes of Granite 3.1 1B-A400M, experts are timed too. `llama-bench` is looked for on PATH.
"""

import os
import shutil
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np
from harness import Row, best, llama_bench, process, seconds

from gpucore.embedding import Embedder
from gpucore.llm import LLM
from gpucore_cpu.native import thread_count
from support.decoders import plain_device
from support.encoder_models import cosines, paragraphs
from support.gguf_models import reference_logits, write_random

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
QUERY = "how do I pick a compute backend at run time?"
DECODE_TARGETS = {"q4_0": 1.4, "q4_k_m": 1.4, "q8_0": 1.2}
ROUNDS = 7


def rows(device, peers):
    if device.backend != "cpu":
        return
    yield from embedding(device, peers)
    with tempfile.TemporaryDirectory() as folder:
        paths = {kind: smollm(kind, folder) for kind in DECODE_TARGETS}
        for kind, target in DECODE_TARGETS.items():
            yield from generation(device, paths[kind], [target, 1.2], peers)
        load = f"from gpucore.llm import LLM; llm = LLM.load({str(paths['q4_k_m'])!r}, 'cpu')"
        yield first_use("token", f"{load}; next(llm.generate('Hi there'))")
    if (real := os.environ.get("GPUCORE_TEST_MODELS")) and (granite := Path(real, "granite-q8_0.gguf")).exists():
        yield from generation(device, granite, [1.4, 2], peers, logits_by_definitions)


def logits_by_definitions(path, ids):
    with LLM.load(path, plain_device(), context=len(ids)) as llm:
        return llm.logits(ids)


def smollm(kind, folder):
    if real := os.environ.get("GPUCORE_TEST_MODELS"):
        return Path(real, f"smollm2-{kind}.gguf")
    return write_random(Path(folder, f"random-135m-{kind}.gguf"), "smollm-135m", kind.upper())


def embedding(device, peers):
    ours, texts = Embedder.load(MINILM, device).encode, paragraphs()[:128]
    # ONNX Runtime's best batch size depends on the processor, so it gets the best of three.
    theirs = [onnx_runtime(batch) for batch in (1, 4, 32)]
    assert cosines(ours([QUERY, *texts]), theirs[0]([QUERY, *texts])).min() >= 0.9999
    for job, text in [("a query", QUERY), ("a paragraph", " ".join(texts)[:250])]:
        mine, other = best(lambda text=text: ours([text]), lambda text=text: theirs[0]([text]), repeat=30)
        yield Row(f"Embed {job}, MiniLM-L6", "ms", 1e3 * mine, None, "ONNX Runtime", 1e3 * other, 1.25)
    mine, *others = best(*(lambda encode=encode: encode(texts) for encode in (ours, *theirs)))
    yield Row("Embed many texts, MiniLM-L6", "texts/s", 128 / mine, None, "ONNX Runtime", 128 / min(others), 1.25)

    start = f"from gpucore.embedding import Embedder; assert Embedder.load({MINILM!r}).encode('hi').any()"
    peer = f"import sentence_transformers as st; st.SentenceTransformer({MINILM!r}, device='cpu').encode('hi')"
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    mine, other = seconds(process(start, offline), process(peer if peers else "", offline), rounds=3, pick=min)
    yield Row("Process start to first vector", "s", mine, None, "sentence-transformers", other if peers else None, 6)
    yield first_use("vector", start)


def first_use(what, code):
    with tempfile.TemporaryDirectory() as empty:
        started = time.perf_counter()
        process(code, os.environ | {"GPUCORE_CACHE_DIR": empty})()
        return Row(f"First {what}, with an empty cache", "s", time.perf_counter() - started, 15)


def onnx_runtime(batch):
    download = import_module("huggingface_hub").hf_hub_download
    options = import_module("onnxruntime").SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = import_module("onnxruntime").InferenceSession(download(MINILM_ONNX, "onnx/model.onnx"), options)
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(MINILM).backend_tokenizer
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)

    def encode(texts):
        order, vectors = np.argsort([len(text) for text in texts]), np.empty((len(texts), 384), np.float32)
        for chosen in np.split(order, range(batch, len(texts), batch)):
            encoded = tokenizer.encode_batch([texts[index] for index in chosen])
            ids, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])
            (states,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            vectors[chosen] = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return encode


def generation(device, path, targets, peers, reference=reference_logits):
    llm, peer = LLM.load(path, device), peers and shutil.which("llama-bench")
    prose = llm.tokenizer.encode(" ".join(paragraphs()[:200]))
    prompts = (prose[start : start + 512] for start in range(0, len(prose), 37))  # none can reuse another's cache

    def decode():
        return llm.generate(prose[:1], max_tokens=128, ignore_eos=True, speculate=False).wait()

    def prompt():
        assert not llm.generate(next(prompts), max_tokens=1).wait().cached_tokens

    check_generation(llm, path, reference, [*prose[:1], *(token.id for token in decode().tokens)], prose[:512])
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(np.divide([128, 512], seconds(decode, prompt, rounds=1)))
        theirs.append(their_rates(path) if peer else [0, 0])
    jobs = zip(["Decode 128", "Prompt of 512"], np.max(ours, 0), np.max(theirs, 0), targets, strict=True)
    for job, mine, other, ratio in jobs:
        yield Row(f"{job} tokens, {path.stem}", "tokens/s", float(mine), None, "llama.cpp", float(other) or None, ratio)


def check_generation(llm, path, reference, decoded, prompt):
    """Against a reference in float32, on the same weights."""
    wanted = reference(path, decoded)[:-1]
    assert (wanted.max(1) - wanted[np.arange(128), decoded[1:]]).max() < 0.5
    exact, ours = (
        x - np.logaddexp.reduce(x, 1, keepdims=True)
        for x in (np.float64(reference(path, prompt)), np.float64(llm.logits(prompt)))
    )
    assert (np.exp(exact) * (exact - ours)).sum(1).mean() < 5e-3


def their_rates(path):
    rates = llama_bench(path, "-t", thread_count(), "-n", 128, "-p", 512, "-r", 1)
    return rates[0, 128, 0], rates[512, 0, 0]
