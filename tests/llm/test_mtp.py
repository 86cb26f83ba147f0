"""A file's own layer for multi-token prediction drafts as that of transformers does."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gpucore.llm import LLM, speculation
from gpucore.llm.runner import Runner
from support.checkpoints import Case, write_checkpoint
from support.decoders import allowed_kl, ids_of, mean_kl, random_ids

PROMPT = random_ids(80)
QWEN35 = Case(
    "qwen3_5_text",
    {
        "layer_types": ["linear_attention", "full_attention"], "head_dim": 64, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64,
    },
)  # fmt: skip
NAMES = {
    "mtp_block": "layers.0", "eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
}  # fmt: skip


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The folder, and what gives the logits of the steps that draft after some ids."""
    torch, layers = pytest.importorskip("torch"), pytest.importorskip("transformers.modeling_layers")
    model = write_checkpoint(QWEN35, folder := tmp_path_factory.mktemp("mtp") / "model")
    decoder = model.model
    mtp = layers.MtpLayer(model.config, type(decoder.layers[1]), type(decoder.norm), 1).eval().requires_grad_(False)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in mtp.state_dict().items():
        tensor.copy_((torch.randn_like(tensor) * (0.2 if tensor.ndim == 1 else tensor.shape[1] ** -0.5)).half())
        first, _, rest = name.partition(".")
        tensors[f"mtp.{NAMES[first]}.{rest}"] = tensor.numpy()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def drafting_logits(ids, draft):
        hidden = decoder(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state
        hidden, rows = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1), []
        for length in range(len(ids), len(ids) + len(draft)):
            tokens, positions = decoder.embed_tokens(torch.tensor([(ids + draft)[:length]])), torch.arange(length)[None]
            rope = decoder.rotary_emb(tokens, positions[None].expand(3, 1, -1))
            mask = torch.full((length, length), -torch.inf).triu(1)[None, None]
            last = mtp(tokens, hidden, rope, mask, positions, None)[:, -1:]
            hidden = torch.cat([hidden, last], 1)
            rows.append(model.lm_head(last)[0, 0].numpy())
        return np.array(rows)

    return folder, drafting_logits


def test_its_drafts_are_those_of_transformers_and_change_no_token(checkpoint, device, monkeypatch):
    folder, drafting_logits = checkpoint
    propose, proposals = Runner.propose, []

    def watched(runner, sequences, count, **options):
        (draft,) = drafts = propose(runner, sequences, count, **options)
        proposals.append((sequences[0].ids.copy(), draft, runner.workspace.logits[:1].numpy()))
        return drafts

    monkeypatch.setattr(Runner, "propose", watched)
    monkeypatch.setattr(speculation, "_step_bytes", lambda layers, *_: 1e9 * 100 ** len(layers))  # as in a deep model
    monkeypatch.setattr(speculation, "_OTHER_GPU", speculation._CPU)
    options = {"max_tokens": 12, "ignore_eos": True, "repetition_penalty": 2}
    with LLM.load(folder, device) as llm:
        plain = llm.generate(PROMPT, speculate=False, **options).wait()
        reply = llm.generate(PROMPT, **options).wait()
    assert ids_of(reply.tokens) == ids_of(plain.tokens) and reply.cached_tokens == 64
    assert len(proposals) > 2 and len(proposals[0][1]) > 2
    for ids, draft, logits in proposals[:3]:
        assert mean_kl(drafting_logits(ids, draft)[-1:], logits) < allowed_kl(device, "F16")
