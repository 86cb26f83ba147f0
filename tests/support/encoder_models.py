"""Encoder models of each family with random weights, laid out as sentence-transformers saves them, and texts."""

import json
import re
import string
from functools import cache

import numpy as np
import pytest

from gpucore import FileFormat, dtypes
from gpucore.embedding.description import describe
from gpucore.formats import safetensors
from gpucore.formats.files import Folder
from gpucore.models.family import all_families

MINILM = {"width": 384, "inner": 1536, "layers": 6, "heads": 12, "words": 30522, "places": 512, "limit": 256}
BERT_BASE = MINILM | {"width": 768, "inner": 3072, "layers": 12}
SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]

_CLASSIFIERS = {  # the model's class, and its two products
    "bert": ("Bert", "pooler.dense", "classifier"),
    "distilbert": ("DistilBert", "pre_classifier", "classifier"),
    "xlm-roberta": ("XLMRoberta", "classifier.dense", "classifier.out_proj"),
    "mpnet": ("MPNet", "classifier.dense", "classifier.out_proj"),
    "modernbert": ("ModernBert", "head.dense", "classifier"),
}


@cache
def paragraphs():
    """English prose of uneven length, from Python's own manual."""
    from pydoc_data.topics import topics

    return [" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n") if len(part) > 20]


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def edit_tensors(folder, changes):
    """Replace tensors, or with None remove them."""
    file = safetensors.Safetensors.open(path := folder / "model.safetensors")
    tensors = {name: file.array(name).copy() for name in file.entries} | changes
    del file  # Windows replaces no file that is mapped
    safetensors.write(path, {name: array for name, array in tensors.items() if array is not None})


def write_model(
    folder,
    model_type="bert",
    *,
    width=64,
    inner=128,
    layers=2,
    heads=2,
    words=600,
    places=80,
    limit=48,
    pooling="mean",
    head=("Normalize",),
    dtype="float32",
):
    """`head` has "Normalize", or for a Dense module its number of outputs."""
    family = next(family for family in all_families() if family.model_type == model_type)
    rng, dtype = np.random.default_rng(0), dtypes.dtype_of(dtype)

    def save(within, shapes):
        def values(name, shape):
            spread = shape[1] ** -0.5 if len(shape) == 2 and "relative" not in name else 0.1 if len(shape) == 1 else 1
            yield dtype.encode(rng.standard_normal(shape, np.float32) * spread + bool(re.search("orm.weight", name)))

        tensors = {name: safetensors.Pieces(shape, dtype, values(name, shape)) for name, shape in shapes.items()}
        safetensors.write(folder / within / "model.safetensors", tensors)

    sizes = {"embedding_length": width, "feed_forward_length": inner, "block_count": layers}
    sizes |= {"attention.head_count": heads, "hidden_act": "gelu"}
    sizes = {family.keys.get(key, key): size for key, size in sizes.items()}
    config = {"model_type": model_type, "vocab_size": words, "max_position_embeddings": places, "pad_token_id": 1}
    write_json(folder / "config.json", config | sizes | {"type_vocab_size": 2})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": limit})
    write_json(folder / "tokenizer.json", _tokenizer(words))
    special = {"pad_token": "[PAD]", "sep_token": "[SEP]"}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **special})
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, "pooling_mode": pooling})
    save("", _shapes(family, width, inner, layers, heads, words, places))

    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    for index, step in enumerate(head, 2):
        kind = "Normalize" if step == "Normalize" else "Dense"
        modules[within := f"{index}_{kind}"] = kind
        if kind == "Dense":
            write_json(folder / within / "config.json", {"in_features": width, "out_features": step})
            save(within, {"linear.weight": (step, width), "linear.bias": (step,)})
            width = step
    listed = [
        {"idx": index, "name": str(index), "path": within, "type": f"sentence_transformers.models.{kind}"}
        for index, (within, kind) in enumerate(modules.items())
    ]
    write_json(folder / "modules.json", listed)
    return folder


def make_reranker(folder, labels=1):
    """Give a model a classifier in place of its sentence-transformers files, as transformers saves one."""
    config, rng = json.loads((folder / "config.json").read_text()), np.random.default_rng(1)
    width, (name, hidden, output) = config.get("hidden_size") or config["dim"], _CLASSIFIERS[config["model_type"]]
    shapes = {f"{hidden}.weight": (width, width), f"{output}.weight": (labels, width), f"{output}.bias": (labels,)}
    shapes |= {"head.norm.weight" if name == "ModernBert" else f"{hidden}.bias": (width,)}
    head = {key: rng.standard_normal(shape, np.float32) * 2 * width**-0.5 for key, shape in shapes.items()}
    edit_tensors(folder, {key: values + ("norm" in key) for key, values in head.items()})
    named = {"id2label": {index: f"LABEL_{index}" for index in range(labels)}}
    edit_json(folder / "config.json", architectures=[f"{name}ForSequenceClassification"], **named)
    limit = json.loads((folder / "sentence_bert_config.json").read_text())["max_seq_length"]
    edit_json(folder / "tokenizer_config.json", model_max_length=limit)
    for file in ("modules.json", "sentence_bert_config.json"):
        (folder / file).unlink()
    return folder


def _shapes(family, width, inner, layers, heads, words, places):
    names, token_types = family.tensors, family.model_type not in ("distilbert", "mpnet")
    tables = {"word": words, "position": places} | ({"token_type": 2} if token_types else {})
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, width) for name, rows in tables.items()}
    if "attn_rel_b" in names:
        shapes[f"{names['attn_rel_b']}.weight"] = (32, heads)
    layer = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (width, width)) | {"ffn_up": (inner, width)}
    layer |= {"ffn_down": (width, inner), "attn_output_norm": (width,), "layer_output_norm": (width,)}
    parts = {f"{names['blk']}.{at}.{names[name]}": shape for at in range(layers) for name, shape in layer.items()}
    for name, shape in (parts | {"embeddings.LayerNorm": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def _tokenizer(size):
    """WordPiece that cuts long words in pieces. Like MiniLM's file, it has a padding and a limit of its own."""
    letters = string.ascii_lowercase + string.digits
    words = re.findall("[a-z]+", " ".join(paragraphs()).lower())
    pieces = ["##" * (at > 0) + word[at : at + 8] for word in words for at in range(0, len(word), 8)]
    tokens = [*SPECIAL, *letters, *string.punctuation, *(f"##{letter}" for letter in letters), *pieces]
    tokens += [*map(str, range(size // 100)), *(f"unused{index}" for index in range(size))]
    return word_piece(list(dict.fromkeys(tokens))[:size], length=16)


def word_piece(words, length):
    """A tokenizer.json for `words`, of which [CLS] and [SEP] are the third and fourth. It pads and cuts to `length`."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    cleaning = dict.fromkeys(["clean_text", "handle_chinese_chars", "lowercase"], True)
    padding = {"pad_id": words.index("[PAD]"), "pad_type_id": 0, "pad_token": "[PAD]"}
    return {
        "version": "1.0",
        "truncation": {"max_length": length, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "padding": {"strategy": {"Fixed": length}, "direction": "Right", **padding},
        "added_tokens": [{"id": words.index(word), "content": word, **flags} for word in SPECIAL if word in words],
        "normalizer": {"type": "BertNormalizer", "strip_accents": None, **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: index for index, word in enumerate(words)},
        },
    }


def load_real(kind, name, device, **options):
    """An `Embedder` or a `Reranker` from the hub, or a skipped test."""
    try:
        return kind.load(name, device, **options)
    except FileFormat as error:
        if "from the hub failed" not in error.message:
            raise
        pytest.skip(f"needs to download {name}")


def cosines(ours, theirs):
    ours, theirs = np.float64(ours), np.float64(theirs)
    return np.vecdot(ours, theirs) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1)


def describe_with(path):
    """For fuzzing: read a model's settings with the file "anything.NAME" beside them in place of NAME.json."""
    path.with_name(f"{path.suffix[1:]}.json").write_bytes(path.read_bytes())
    return describe(Folder(path.parent))
