import json
import os
import shutil

import psutil
import pytest

import gpucore
from gpucore.embedding import Embedder
from gpucore.formats.safetensors import Safetensors
from support.encoder_models import edit_json, edit_tensors, write_json

WORDS = "embeddings.word_embeddings.weight"


def fingerprint(model):
    return Embedder.load(model, "cpu").fingerprint


def test_it_is_the_same_from_any_path_device_and_dtype(device, tiny, model):
    edit_json(model / "tokenizer.json", padding=None)
    edit_json(model / "config.json", transformers_version="9")
    embedder = Embedder.load(model, device, dtype="float16", batch_tokens=64)
    shutil.rmtree(model, ignore_errors=True)
    assert embedder.fingerprint == fingerprint(tiny)


def test_one_weight_or_one_setting_changes_it(model):
    seen = [fingerprint(model)]
    words = Safetensors.open(model / "model.safetensors").array(WORDS).copy()
    words[317, 9] += 1e-3
    normalizer = json.loads((model / "tokenizer.json").read_text())["normalizer"] | {"lowercase": False}
    prompts = {"prompts": {"query": "find: "}, "default_prompt_name": "query"}
    for change in [
        lambda: edit_tensors(model, {WORDS: words}),
        lambda: edit_json(model / "1_Pooling/config.json", pooling_mode="cls"),
        lambda: edit_json(model / "config.json", num_attention_heads=4),
        lambda: edit_json(model / "sentence_bert_config.json", max_seq_length=32),
        lambda: edit_json(model / "tokenizer.json", normalizer=normalizer),
        lambda: write_json(model / "config_sentence_transformers.json", prompts),
    ]:
        change()
        seen.append(fingerprint(model))
    assert len(set(seen)) == len(seen)


def test_it_never_describes_weights_other_than_those_loaded(model):
    embedder = Embedder.load(model, "cpu")
    os.utime(model / "model.safetensors", (1, 1))
    with pytest.raises(gpucore.FileFormat, match="written over"):
        _ = embedder.fingerprint


def test_closing_lets_go_of_the_files(model):
    with Embedder.load(model, "cpu") as embedder:
        pass
    assert not [file for file in psutil.Process().open_files() if str(model) in file.path]
    with pytest.raises(gpucore.NotInitialized, match="closed"):
        _ = embedder.fingerprint
