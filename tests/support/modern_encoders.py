"""Embedders with rope and random weights, laid out as their makers publish them. Nothing here needs torch."""

import json

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from gpucore.formats import safetensors
from support.encoder_models import edit_json, paragraphs, write_json, write_model

SMALL = {"width": 128, "inner": 96, "layers": 4, "heads": 2, "words": 700, "places": 300, "window": 16}
MODERNBERT_BASE = {"width": 768, "inner": 1152, "layers": 22, "heads": 12, "words": 2000, "places": 8192, "window": 128}
FAMILIES = ("modernbert", "nomic_bert", "qwen3", "gemma3_text")


def write_modern(folder, family, config=None, spread=1.5, **sizes):
    """`sizes` overrule those of SMALL, and `config` the keys of config.json.

    The usual `spread` of the weights is enough for attention to choose, and for gates to open and shut.
    """
    sizes = SMALL | sizes
    pooling, head = {"qwen3": ("lasttoken", ()), "gemma3_text": ("mean", (256, sizes["width"]))}.get(
        family, ("mean", ())
    )
    usual = {key: sizes[key] for key in ("width", "heads", "words")}
    write_model(folder, **usual, layers=1, limit=sizes["places"], pooling=pooling, head=(*head, "Normalize"))
    for dense in folder.glob("*_Dense"):
        edit_json(dense / "config.json", bias=False, activation_function="torch.nn.modules.linear.Identity")
        file = safetensors.Safetensors.open(dense / "model.safetensors")
        safetensors.write(file.path, {"linear.weight": file.array("linear.weight")})

    names = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"]
    settings = dict(zip([*names, "max_position_embeddings"], sizes.values(), strict=False)) | {"model_type": family}
    own, layer, others = _LAYOUTS[family](folder, settings | (config or {}), **sizes)
    write_json(folder / "config.json", settings | own | (config or {}))
    shapes = {name.format(index): shape for index in range(sizes["layers"]) for name, shape in layer.items()} | others
    rng = np.random.default_rng(0)

    def values(name, shape):
        if len(shape) == 2:
            return rng.standard_normal(shape, np.float32) * np.float32(spread * shape[1] ** -0.5)
        return rng.standard_normal(shape, np.float32) * 0.3 + (name.endswith("weight") and family != "gemma3_text")

    safetensors.write(
        folder / "model.safetensors", {name: values(name, shape) for name, shape in shapes.items() if shape}
    )
    return folder


def _modernbert(folder, config, width, inner, words, window, **_):
    _write_tokenizer(
        folder, words, "[CLS] $A [SEP]", "PreTrainedTokenizerFast", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    )
    ids = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
    own = {"architectures": ["ModernBertModel"], "local_attention": window, "global_attn_every_n_layers": 3, **ids}
    own |= {"global_rope_theta": 16000.0, "local_rope_theta": 100.0, "norm_eps": 1e-3, "layer_norm_eps": 1e-3}
    parts = {"attn.Wqkv": (3 * width, width), "attn.Wo": (width, width), "mlp.Wi": (2 * inner, width)}
    parts |= {"mlp.Wo": (width, inner), "attn_norm": (width,), "mlp_norm": (width,)}
    layer = _weights({f"layers.{{}}.{name}": shape for name, shape in parts.items()}, config.get("norm_bias"))
    others = _weights({"embeddings.norm": (width,), "final_norm": (width,)}, config.get("norm_bias"))
    others |= {"layers.0.attn_norm.weight": None, "layers.0.attn_norm.bias": None}
    return own, layer, others | {"embeddings.tok_embeddings.weight": (words, width)}


def _nomic_bert(folder, config, width, inner, layers, heads, words, **_):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    own = {"architectures": ["NomicBertModel"], "auto_map": {"AutoModel": "elsewhere--modeling.NomicBertModel"}}
    own |= {"n_embd": width, "n_inner": inner, "n_layer": layers, "n_head": heads, "n_positions": 8192}
    own |= dict.fromkeys(["causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False)
    own |= {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False}
    own |= {"rotary_emb_scale_base": None, "rotary_scaling_factor": None, "activation_function": "swiglu"}
    own |= {"layer_norm_epsilon": 1e-12, "attn_pdrop": 0.0, "use_flash_attn": True, "fused_bias_fc": True}
    own |= {"max_position_embeddings": 64, "type_vocab_size": 2, "bos_token_id": 2, "scale_attn_weights": True}
    parts = {"attn.Wqkv": (3 * width, width), "attn.out_proj": (width, width), "mlp.fc2": (width, inner)}
    layer = _weights(parts | dict.fromkeys(["mlp.fc11", "mlp.fc12"], (inner, width)))
    layer |= _weights(dict.fromkeys(["norm1", "norm2"], (width,)), biases=True)
    tables = {"embeddings.word_embeddings": (words, width), "embeddings.token_type_embeddings": (2, width)}
    others = _weights(tables) | _weights({"emb_ln": (width,)}, biases=True)
    return own, {f"encoder.layers.{{}}.{name}": shape for name, shape in layer.items()}, others


def _qwen3(folder, config, **sizes):
    _write_tokenizer(folder, sizes["words"], "$A <|endoftext|>", "Qwen2Tokenizer", ["<|endoftext|>"])
    prompts = {"query": "Instruct: find the passage\nQuery:", "document": ""}
    write_json(folder / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": None})
    own = {"architectures": ["Qwen3ForCausalLM"], "head_dim": 128, "rope_theta": 1e4, "tie_word_embeddings": True}
    return _decoder(config, own, ["input", "post_attention"], **sizes)


def _gemma(folder, config, **sizes):
    _write_tokenizer(
        folder, sizes["words"], "<bos> $A <eos>", "GemmaTokenizer", ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    )
    own = {"architectures": ["Gemma3TextModel"], "head_dim": 256, "query_pre_attn_scalar": 256, "rope_theta": 1e4}
    own |= {"use_bidirectional_attention": True, "sliding_window": sizes["window"], "rope_local_base_freq": 100.0}
    own |= {"layer_types": ["sliding_attention" if (at + 1) % 6 else "full_attention" for at in range(sizes["layers"])]}
    return _decoder(config, own, ["input", "post_attention", "pre_feedforward", "post_feedforward"], **sizes)


def _decoder(config, own, norms, width, inner, heads, words, **_):
    own |= {"num_key_value_heads": 1, "rms_norm_eps": 1e-6}
    size, kv_heads = ((own | config)[key] for key in ("head_dim", "num_key_value_heads"))
    parts = {"q_proj": (heads * size, width), "o_proj": (width, heads * size), "q_norm": (size,), "k_norm": (size,)}
    parts |= dict.fromkeys(["k_proj", "v_proj"], (kv_heads * size, width))
    parts = {f"self_attn.{name}": shape for name, shape in parts.items()} | {"mlp.down_proj": (width, inner)}
    parts |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, width))
    parts |= {f"{name}_layernorm": (width,) for name in norms}
    layer = _weights({f"layers.{{}}.{name}": shape for name, shape in parts.items()})
    return own, layer, _weights({"embed_tokens": (words, width), "norm": (width,)})


_LAYOUTS = dict(zip(FAMILIES, (_modernbert, _nomic_bert, _qwen3, _gemma), strict=True))


def _weights(shapes, biases=False):
    named = {f"{name}.weight": shape for name, shape in shapes.items()}
    return named | {f"{name}.bias": shape[:1] for name, shape in shapes.items() if biases}


def _write_tokenizer(folder, words, template, name, special):
    """BPE that is trained on `paragraphs`: over bytes, or for Gemma falling back on them."""
    if name == "GemmaTokenizer":
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
        tokenizer.normalizer, tokenizer.pre_tokenizer = (
            normalizers.Replace(" ", "▁"),
            pre_tokenizers.Metaspace(prepend_scheme="never"),
        )
        options = {"special_tokens": special + [f"<0x{byte:02X}>" for byte in range(256)]}
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.normalizer, tokenizer.pre_tokenizer = (
            normalizers.NFC(),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        )
        options = {"special_tokens": special, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator(
        paragraphs()[: words // 2], trainers.BpeTrainer(vocab_size=words, show_progress=False, **options)
    )
    ids = [(token, index) for index, token in enumerate(special)]
    pair = f"{template} $B {template.split()[-1]}"
    tokenizer.post_processor = processors.TemplateProcessing(single=template, pair=pair, special_tokens=ids)
    file = json.loads(tokenizer.to_str())
    file["added_tokens"] = [
        token | {"lstrip": token["content"] == "[MASK]"} for token in file["added_tokens"][: len(special)]
    ]
    if name == "GemmaTokenizer":  # which has no embedding
        file["added_tokens"].append(file["added_tokens"][0] | {"id": words, "content": "<image_soft_token>"})
    write_json(folder / "tokenizer.json", file)
    roles = {f"{token.strip('[]<>').lower()}_token": token for token in special if "|" not in token}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": name, **roles})
