"""Feed-forward weights in the host's memory, beside a GPU that runs all the rest."""

import gc
import json

import numpy as np
import pytest

import gpucore
import gpucore_mock
from gpucore import ops
from gpucore.core.device import pool_of
from gpucore.core.graph import Graph
from gpucore.llm import LLM, speculation
from gpucore.models.offload.streaming import Streamer
from support.decoders import (
    allowed_kl,
    defined_logits,
    ids_of,
    load_offloaded,
    log_softmax,
    mean_kl,
    random_ids,
)
from support.shapes import write_shape

MIB = 1 << 20
SMALL = {"vocab_size": 512, "embedding_length": 64, "context_length": 1024, "attention.head_count": 2}
SMALL |= {"attention.head_count_kv": 1, "attention.key_length": 64, "attention.value_length": 64}
EXPERTS = SMALL | {"expert_count": 8, "expert_used_count": 4, "expert_feed_forward_length": 64}
# Every token goes to all the experts, so that no near tie in a router decides a comparison.
WIDE = SMALL | {"embedding_length": 256, "feed_forward_length": 256, "block_count": 2}
WIDE |= {"expert_count": 4, "expert_used_count": 4, "expert_feed_forward_length": 256}
DELTA_NET = {"ssm.time_step_rank": 2, "ssm.group_count": 1, "ssm.state_size": 64, "ssm.inner_size": 128}
DELTA_NET |= {"full_attention_interval": 2, "expert_shared_feed_forward_length": 64}
GEMMA = {"attention.shared_kv_layers": 0, "attention.sliding_window_pattern": [True, False]}
STYLES = {  # of experts: a shape, its types and its changes
    "plain": ("qwen3-30b-a3b", "IQ2_XXS", {}),
    "gated shared": ("qwen3.5-35b-a3b", "Q4_K_M", DELTA_NET),
    "normed shared": ("tiny-gemma4", "Q4_K_M", GEMMA | {"expert_feed_forward_length": 96}),
    "biased": ("tiny-gpt-oss", "MXFP4", {"embedding_length": 320, "expert_feed_forward_length": 160}),
}
SAMPLED = {"temperature": 1.0, "top_k": 3, "ignore_eos": True}
PROMPT = random_ids(70)


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("offload")
    hybrid = DELTA_NET | {"block_count": 2}
    deep = {"block_count": 12, "expert_feed_forward_length": 256}  # 1.5 MiB of experts in each layer
    return {
        "dense": tiny("gemma3", types="Q4_K_M", hidden_size=256, intermediate_size=256, num_hidden_layers=2),
        "experts": write_shape(folder / "hybrid.gguf", "qwen3.5-35b-a3b", **EXPERTS | hybrid),
        "deep": write_shape(folder / "deep.gguf", "qwen3-30b-a3b", **EXPERTS | deep),
    }


@pytest.fixture
def mocks():
    """GPUs that put their work off until something waits for it."""
    with gpucore_mock.simulate(*2 * [{"memory": "1GiB", "features": {"host_view", "streams"}}]):
        yield [gpucore.pick(f"mock:{index}") for index in range(2)]


def used(*devices):
    gc.collect()
    return [device.memory().used for device in (*devices, gpucore.pick("cpu"))]


def assert_as_whole(path, prompt, reply, allowed=1e-4):
    """Each token has the probability that the whole model's definition gives it."""
    ids = ids_of(reply.tokens)
    wanted = log_softmax(defined_logits(path, prompt + ids))[len(prompt) - 1 + np.arange(len(ids)), ids]
    assert np.mean((wanted - [token.logprob for token in reply.tokens]) ** 2) / 2 < allowed


def check_generating(path, device, types):
    """The later rounds reuse a prefix, record their passes, and replay them."""
    before = used(device)
    with load_offloaded(path, device, context=256) as llm:
        llm.check_residency()
        assert mean_kl(defined_logits(path, PROMPT), llm.logits(PROMPT)) < allowed_kl(device, types)
        for seed in range(4):
            streamed = llm.generate(long := random_ids(50, seed + 20), max_tokens=1).wait()
            prompts = [PROMPT + random_ids(3, seed), random_ids(5, seed + 9)]
            replies = llm.generate_batch(prompts, max_tokens=4, **SAMPLED)
        assert replies[0].cached_tokens == 64
        assert_as_whole(path, long, streamed, allowed_kl(device, types))
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_as_whole(path, prompt, reply, allowed_kl(gpucore.pick("cpu"), types))
    assert used(device) == before


@pytest.mark.parametrize(("kind", "types"), [("dense", "Q4_K_M"), ("experts", "F32")])
def test_it_gives_what_it_does_whole(models, mocks, kind, types):
    check_generating(models[kind], mocks[0], types)


def test_each_driver_gives_what_it_does_whole(models, driver_device):
    check_generating(models["experts"], driver_device, "F32")


def test_cuda_streams_quantised_weights(models, cuda):
    check_generating(models["dense"], cuda, "Q4_K_M")


@pytest.mark.parametrize("style", STYLES)
def test_cuda_offloads_each_style_of_quantised_experts(tmp_path, cuda, style):
    shape, types, changes = STYLES[style]
    check_generating(write_shape(tmp_path / "model.gguf", shape, types, **WIDE | changes), cuda, types)


def test_a_prompt_streams_each_weight_once_and_a_step_none(models, mocks, monkeypatch):
    fetch, fetched = Streamer.fetch, []
    monkeypatch.setattr(Streamer, "fetch", lambda self, number: fetched.append(number) or fetch(self, number))
    with load_offloaded(models["experts"], mocks[0]) as llm:
        llm.generate(random_ids(600), max_tokens=5, ignore_eos=True).wait()
    assert fetched == [*range(6)]


def test_a_step_hints_at_the_next_layers_experts(models, mocks, monkeypatch):
    mix, guessed, right = ops.mix_experts, {}, []

    def mix_experts(x, experts, ids, scores, out):
        if (guess := guessed.pop(id(experts), None)) is not None:
            right.extend(np.isin(guess, ids.numpy()))
        mix(x, experts, ids, scores, out=out)

    def prefetch_experts(experts, ids):
        mocks[0].synchronize()
        guessed[id(experts)] = ids.numpy()[0]

    monkeypatch.setattr(ops, "mix_experts", mix_experts)
    monkeypatch.setattr(ops, "prefetch_experts", prefetch_experts)
    with load_offloaded(models["deep"], mocks[0]) as llm:
        llm.generate([7], max_tokens=1).wait()
    assert not guessed and len(right) == 11 * 4
    assert np.mean(right) > 0.7  # half would be by chance


def test_passes_that_pause_for_each_other_get_their_own_weights(models, mocks, monkeypatch):
    monkeypatch.setattr("gpucore.llm.runner.PIECE_SECONDS", 0)
    path, prompts = models["deep"], [random_ids(200), random_ids(40, 1), random_ids(3, 2)]
    with load_offloaded(path, mocks[0]) as llm:
        replies = [llm.generate(prompt, max_tokens=3, **SAMPLED) for prompt in prompts]
        for reply in replies:
            reply.expect(object())
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_as_whole(path, prompt, reply.wait())


def test_drafts_and_schemas_work(models, mocks, monkeypatch):
    pytest.importorskip("llguidance")
    monkeypatch.setattr(speculation, "_best_length", lambda *_, **__: (2, 3))  # so that drafts seem to pay
    with load_offloaded(models["experts"], mocks[0], draft=models["experts"]) as llm:
        reply = llm.generate(PROMPT[:9], max_tokens=12, seed=1, **SAMPLED).wait()
        assert reply.accepted_tokens
        assert_as_whole(models["experts"], PROMPT[:9], reply)
        assert json.loads(llm.generate("hi", json_schema={"enum": [[1, 2], [3]]}).text) in ([1, 2], [3])


def test_as_few_experts_as_will_do_go_to_the_host_and_the_budget_holds(models, mocks):
    path, card, seen = models["deep"], mocks[0], []
    for budget in 3, 9, 19, 23:
        card.set_budget(budget * MIB)
        with LLM.load(path, [card, "cpu"], context=128) as llm:
            seen.append({(part.device, part.holds): len(part.layers) for part in llm.plan.parts})
            llm.generate(PROMPT, max_tokens=3, ignore_eos=True).wait()
            assert llm.context == 128 and llm.plan.weights < 1.01 * path.stat().st_size
    alone, more, fewer, whole = seen
    assert alone == {("cpu:0", "layers"): 12} and whole == {("mock:0", "layers"): 12}
    assert more["cpu:0", "experts"] > fewer["cpu:0", "experts"] and more["mock:0", "layers"] == 12


def test_two_cards_offload_only_what_both_cannot_hold(models, mocks):
    for card in mocks:
        card.set_budget("10MiB")
    with LLM.load(models["deep"], [*mocks, "cpu"], context=128) as llm:
        assert "on cpu:0 for the experts of layers 0 to " in str(llm.plan)
        assert [device.id for device in llm.devices] == ["mock:0", "mock:1", "cpu:0"]
        assert_as_whole(models["deep"], PROMPT, llm.generate(PROMPT, max_tokens=5, **SAMPLED).wait())


def test_a_host_with_no_room_is_named_and_nothing_stays(models, mocks):
    cpu, before = gpucore.pick("cpu"), used(mocks[0])
    mocks[0].set_budget("10MiB")
    cpu.set_budget(before[1] + MIB)
    try:
        with pytest.raises(gpucore.BudgetExceeded, match="cpu:0 has 1 MiB"):
            LLM.load(models["deep"], [mocks[0], cpu])
    finally:
        cpu.set_budget(None)
    assert used(mocks[0]) == before


@pytest.mark.parametrize("failure", [KeyboardInterrupt, gpucore.DriverError])
def test_a_failure_on_the_host_leaves_the_model_usable(models, mocks, monkeypatch, failure):
    replay, failures = Graph.replay, [failure("no")]

    def fail_on_the_host(graph):
        if graph.device.backend == "cpu" and failures:
            raise failures.pop()
        replay(graph)

    monkeypatch.setattr(Graph, "replay", fail_on_the_host)
    with load_offloaded(models["experts"], mocks[0]) as llm:
        with pytest.raises(failure):
            llm.generate(PROMPT, max_tokens=9, ignore_eos=True).wait()
        assert_as_whole(models["experts"], PROMPT, llm.generate(PROMPT, max_tokens=5, **SAMPLED).wait())


@pytest.mark.parametrize("writes", [3, 12])  # while streaming, and in a step
def test_a_lost_card_fails_the_model_by_name(models, mocks, writes):
    with load_offloaded(models["experts"], mocks[0]) as llm:
        mocks[0].inject("write", lambda: gpucore.DeviceLost("an illegal address"), after=writes)
        for _ in range(2):
            with pytest.raises(gpucore.DeviceLost, match=r"mock:0|illegal"):
                llm.generate(PROMPT, max_tokens=9, ignore_eos=True).wait()


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("call", ["write", "read", "synchronize"])
@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_closing_returns_every_byte_while_an_error_is_kept(models, mocks, kind, call, failure):
    """A notebook keeps its last error, with the traceback."""
    card, before = mocks[0], used(mocks[0])
    for after in 0, 2, 7, 11:
        with load_offloaded(models[kind], card, context=128) as llm:
            card.inject(call, failure, after=after)
            with pytest.raises((KeyboardInterrupt, gpucore.DriverError)) as kept:
                llm.generate(PROMPT, max_tokens=9, ignore_eos=True).wait()
        assert kept.value and used(card) == before


def test_the_drivers_rounding_of_the_weights_stays_within_the_budget(tiny, mocks):
    """Each feed-forward matrix is a little over 1 MiB, and so takes 2."""
    path, card = tiny(types="F32", hidden_size=256, intermediate_size=1056, num_hidden_layers=12), mocks[0]
    card.set_budget(48 * MIB)
    with LLM.load(path, [card, "cpu"], context=64) as llm:
        taken = sum(pool_of(card).footprint(each.nbytes) for each in card.allocations())
        assert llm.plan.parts[-1].holds == "feed-forward weights" and taken + llm.plan.parts[0].scratch <= 48 * MIB
