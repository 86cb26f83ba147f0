"""One model over several devices, by layers."""

import contextlib
import gc
import itertools
import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

import gpucore
import gpucore_mock
from gpucore.cli import main
from gpucore.core import host_memory
from gpucore.core.device import pool_of
from gpucore.core.graph import Graph
from gpucore.llm import LLM, loading, lookup, speculation
from gpucore.llm.plan import Part
from gpucore.llm.runner import QueuedPass, Runner
from support.decoders import allowed_kl, defined_logits, ids_of, log_softmax, mean_kl, plain_device, random_ids
from support.shapes import write_shape

KIB, MIB = 1 << 10, 1 << 20
SMALL = {"types": "F32", "hidden_size": 64, "intermediate_size": 64, "head_dim": 64}
DEEP = SMALL | {"intermediate_size": 2048, "num_hidden_layers": 6}  # 1.7 MiB a layer
SAMPLED = {"temperature": 1.0, "top_k": 3, "ignore_eos": True}
PROMPT = random_ids(70)


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    return {
        "dense": tiny(**SMALL, num_hidden_layers=3),
        "recurrent and tied": write_shape(folder / "lfm2.gguf", "tiny-lfm2"),
        "shared cache and layer inputs": write_shape(folder / "gemma4.gguf", "tiny-gemma4"),
        "mtp": write_shape(folder / "mtp.gguf", "tiny-qwen3.5-mtp"),
    }


@pytest.fixture
def mocks():
    """Three GPUs that put their work off until something waits for it."""
    with gpucore_mock.simulate(*3 * [{"memory": "64MiB", "features": {"host_view", "streams"}}]):
        yield [gpucore.pick(f"mock:{index}") for index in range(3)]


@pytest.fixture
def one_layer_each(monkeypatch):
    """However much room there is, each device but the fastest gets one layer."""

    def place(model, limits, devices, sizes):
        edges = itertools.pairwise([*range(len(devices)), len(model.layers)])
        return [Part(device, range(*pair)) for device, pair in zip(devices[::-1], edges, strict=True)]

    monkeypatch.setattr(loading, "place", place)


def where(llm):
    return [(part.device, part.layers) for part in llm.plan.parts]


def assert_as_whole(path, prompts, replies, allowed=1e-4):
    """Each token has the probability that the whole model's definition gives it."""
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = ids_of(reply.tokens)
        wanted = log_softmax(defined_logits(path, prompt + ids))[len(prompt) - 1 + np.arange(len(ids)), ids]
        assert np.mean((wanted - [token.logprob for token in reply.tokens]) ** 2) / 2 < allowed


def check_generating(path, devices):
    """The later rounds reuse a prefix, record their passes, and replay them."""
    gc.collect()
    before = [device.memory().used for device in devices]
    with LLM.load(path, devices, context=256, max_sequences=2) as llm:
        assert llm.devices == tuple(devices)
        llm.check_residency()
        allowed = max(allowed_kl(device, "F32") for device in devices)
        assert mean_kl(defined_logits(path, PROMPT), llm.logits(PROMPT)) < allowed
        for seed in range(4):
            prompts = [PROMPT + random_ids(3, seed), random_ids(5, seed + 9)]
            replies = llm.generate_batch(prompts, max_tokens=4, **SAMPLED)
        assert replies[0].cached_tokens == 64
        assert_as_whole(path, prompts, replies, allowed)
    assert [device.memory().used for device in devices] == before


@pytest.mark.parametrize("kind", ["dense", "recurrent and tied", "shared cache and layer inputs"])
def test_each_kind_of_model_gives_what_it_does_whole(models, mocks, one_layer_each, kind):
    check_generating(models[kind], mocks)
    check_generating(models[kind], [plain_device("discrete"), gpucore.pick("cpu")])


@pytest.mark.parametrize("driver_device", ["opencl"], indirect=True)
def test_opencl_beside_the_cpu(models, one_layer_each, driver_device):
    check_generating(models["recurrent and tied"], [driver_device, gpucore.pick("cpu")])


@pytest.mark.parametrize("kind", ["recurrent and tied", "shared cache and layer inputs", "mtp"])
@pytest.mark.parametrize("other", ["cpu", "opencl"])
def test_cuda_beside_another_backend(models, one_layer_each, cuda, other, kind):
    check_generating(models[kind], [cuda, gpucore.pick(other)])


def test_each_part_of_a_step_is_one_replay(models, mocks, one_layer_each, monkeypatch):
    replay, replayed = Graph.replay, []
    monkeypatch.setattr(Graph, "replay", lambda graph: replayed.append(graph.device) or replay(graph))
    with LLM.load(models["dense"], mocks) as llm, mocks[1].stream():
        reply = llm.generate([5, 6], max_tokens=7, speculate=False, **SAMPLED).wait()
    assert replayed == 5 * mocks[::-1]
    assert_as_whole(models["dense"], [[5, 6]], [reply])


def test_a_step_is_queued_before_the_host_has_read_the_last(models, mocks, one_layer_each, monkeypatch):
    order = []
    for owner, name in (Runner, "step"), (QueuedPass, "wait"):
        call = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, call=call: order.append(call.__name__) or call(*args))
    with LLM.load(models["recurrent and tied"], mocks) as llm:
        reply = llm.generate(random_ids(62), max_tokens=5, speculate=False, **SAMPLED).wait()  # into a second page
    assert order == ["wait", "step", *3 * ["step", "wait"], "wait"]
    assert_as_whole(models["recurrent and tied"], [random_ids(62)], [reply])


@pytest.mark.parametrize("kind", ["recurrent and tied", "mtp"])
def test_an_embedding_that_the_head_needs_is_held_once(models, mocks, one_layer_each, kind):
    with LLM.load(models[kind], mocks[0]) as whole, LLM.load(models[kind], mocks[:2]) as split:
        assert split.nbytes == pytest.approx(whole.nbytes, abs=KIB)  # each device has rope's frequencies


def test_devices_that_share_the_hosts_memory_do_not_each_count_all_of_it(tiny, one_layer_each, monkeypatch):
    path, devices, loaded = tiny(**DEEP), [plain_device("integrated"), plain_device("cpu")], []
    reserve, pools = devices[0].memory().reserve, list(map(pool_of, devices))
    monkeypatch.setattr(host_memory, "free", lambda _: reserve + free - sum(pool.used + pool.cached for pool in pools))
    for free in range(13 * MIB, 25 * MIB, 2 * MIB):
        with contextlib.suppress(gpucore.OutOfMemory), LLM.load(path, devices, context=64, max_sequences=1) as llm:
            loaded.append(free)
            assert llm.plan.total <= free
    assert 0 < len(loaded) < 6


def test_paused_and_preempted_sequences_resume(models, mocks, one_layer_each, monkeypatch):
    monkeypatch.setattr("gpucore.llm.runner.PIECE_SECONDS", 0)
    path, prompts = models["shared cache and layer inputs"], [random_ids(62, seed) for seed in range(2)]
    with LLM.load(path, mocks, context=128, cache_tokens=128) as llm:  # each starts in one page, and then needs both
        assert_as_whole(path, prompts, llm.generate_batch(prompts, max_tokens=6, **SAMPLED))


@pytest.mark.parametrize("drafter", ["mtp", "model"])
def test_drafts_change_no_token(models, mocks, one_layer_each, monkeypatch, drafter):
    sizes = itertools.cycle([1e12, 1])  # so that drafts seem free
    monkeypatch.setattr(speculation, "_step_bytes", lambda *_: next(sizes))
    monkeypatch.setattr(lookup.PromptLookup, "_search", lambda *_: None)
    path, options = models["mtp"], {"max_tokens": 12, "seed": 1, **SAMPLED}
    replies = []
    for devices in mocks[:1], mocks[:2]:
        with LLM.load(path, devices, draft=path if drafter == "model" else None) as llm:
            replies.append(llm.generate(PROMPT[:9], **options).wait())
    whole, split = ((ids_of(reply.tokens), reply.drafted_tokens, reply.accepted_tokens) for reply in replies)
    assert split == whole and replies[1].drafted_tokens and (replies[1].accepted_tokens or drafter == "mtp")


def test_a_schema_holds(models, mocks, one_layer_each):
    pytest.importorskip("llguidance")
    with LLM.load(models["dense"], mocks) as llm:
        assert json.loads(llm.generate("hi", json_schema={"enum": [[1, 2], [3]]}).text) in ([1, 2], [3])


def test_the_fastest_fills_first_and_each_stays_within_its_budget(tiny, mocks):
    path, counts = tiny(**DEEP), []
    for budget in 1, 9, 13, 60:
        mocks[0].set_budget(budget * MIB)
        with LLM.load(path, mocks[:2], context=64) as llm:
            assert llm.context == 64 and [layer for _, layers in where(llm) for layer in layers] == [*range(6)]
            counts.append(len(dict(where(llm)).get("mock:0", ())))
            assert where(llm)[-1][0] == llm.device.id == ("mock:0" if counts[-1] else "mock:1")
            for seed in range(2):
                llm.generate(random_ids(40, seed), max_tokens=3, ignore_eos=True).wait()
            assert mocks[0].memory().used <= sum(part.total for part in llm.plan.parts if part.device == "mock:0")
    assert 0 == counts[0] < counts[1] < counts[2] < counts[3] == 6


@pytest.mark.parametrize("slower", ["integrated", "cpu"])
def test_a_model_that_fits_the_fastest_takes_nothing_from_a_slower_kind(tmp_path, mocks, slower):
    """Whatever room longer passes, or a window for each of four sequences, would take."""
    windows = {"attention.sliding_window": 512, "context_length": 8192, "attention.head_count_kv": 2}
    path, other = write_shape(tmp_path / "model.gguf", "tiny-gemma4", **windows), plain_device(slower)
    mocks[0].set_budget("14MiB")
    with LLM.load(path, mocks[0], context=8192) as alone:
        assert alone.plan.pass_tokens < 256
    with LLM.load(path, [mocks[0], other], context=8192) as llm:
        assert llm.plan == alone.plan


def test_a_split_recurrent_model_gets_the_batch_that_room_was_kept_for(tmp_path, mocks):
    path = write_shape(tmp_path / "model.gguf", "tiny-qwen3.5", block_count=24)
    for device in mocks:
        device.set_budget("10MiB")
    with LLM.load(path, mocks, context=64) as llm:
        assert len(llm.devices) > 1 and llm.plan.max_sequences == 4


def test_residency_is_checked_on_the_device_that_is_named(models, mocks, one_layer_each):
    with LLM.load(models["dense"], mocks[:2]) as llm:
        mocks[1].resident = False
        llm.check_residency("mock:0")
        with pytest.raises(gpucore.NotResident):
            llm.check_residency("mock:1")
        with pytest.raises(gpucore.InvalidArgument, match="none of it lies on mock:2"):
            llm.check_residency(mocks[2])


def test_a_part_has_room_to_lay_out_its_second_largest_weight(tmp_path, mocks, monkeypatch):
    prepare, wide = gpucore.ops.prepare, {"vocab_size": 4096, "embedding_length": 1024}  # two tables of 16 MiB
    monkeypatch.setattr(gpucore.ops, "prepare", lambda weight, *others: prepare(weight.copy(), *others))
    path, used = write_shape(tmp_path / "model.gguf", "tiny-qwen3.5", **wide, block_count=1), set()
    for budget in 47, 49:
        mocks[0].set_budget(budget * MIB)
        with LLM.load(path, mocks[:2], context=64, max_sequences=1) as llm:
            used.add(llm.device.id)
    assert used == {"mock:0", "mock:1"}


def test_layers_that_share_a_cache_stay_together(models, mocks):
    starts = set()
    for budget in range(3 * MIB, 6 * MIB, 96 * KIB):
        mocks[0].set_budget(budget)
        with LLM.load(models["shared cache and layer inputs"], mocks[:2], context=64) as llm:
            starts.add(llm.plan.parts[-1].layers.start)
    assert starts == {0, 1, 2}


def test_nothing_spills_unasked_and_a_refusal_says_what_would_fit(tiny, mocks):
    path = tiny(**DEEP, max_position_embeddings=1 << 16)
    for device in mocks:
        device.set_budget("10MiB")
    with pytest.raises(gpucore.BudgetExceeded, match=r"no context would fit.*--device mock:0\+cpu"):
        LLM.load(path, mocks[0])
    with pytest.raises(gpucore.BudgetExceeded, match=r"on mock:1 for layers 0 to .*would fit$") as refusal:
        LLM.load(path, "mock:0+mock:1", context=1 << 16)
    advised = int(re.search(r"a context of ([\d,]+) would fit", str(refusal.value))[1].replace(",", ""))
    with LLM.load(path, "mock:0+mock:1", context=advised) as llm:
        assert llm.plan.weights < path.stat().st_size and len(llm.devices) == 2
    mocks[1].set_budget("1MiB")
    with pytest.raises(gpucore.BudgetExceeded, match=r"mock:1 has 1 MiB .* no context would fit$"):
        LLM.load(path, mocks[:2])


def test_a_small_draft_model_does_not_crowd_the_other_out_with_its_scratch(tiny, mocks):
    path, draft = tiny(**DEEP), tiny(**SMALL, num_hidden_layers=1)
    mocks[0].set_budget("16MiB")
    with LLM.load(path, [mocks[0], "cpu"], draft=draft, context=256) as llm:
        assert llm.devices == (mocks[0],) and llm.plan.draft < 2 * MIB


def test_a_refusal_says_if_it_is_the_draft_model_that_does_not_fit(tiny, mocks):
    mocks[0].set_budget("5MiB")
    with pytest.raises(gpucore.BudgetExceeded, match="the draft model must lie whole on mock:0"):
        LLM.load(tiny(**DEEP), mocks[:2], draft=tiny(**DEEP), context=64)


@pytest.mark.parametrize("devices", [[], "cpu+", "cpu+cpu:0", ["cpu", 3]])
def test_a_bad_list_of_devices_is_refused(models, devices):
    with pytest.raises(gpucore.InvalidArgument):
        LLM.load(models["dense"], devices)


@pytest.mark.parametrize("failing", range(3))
def test_a_load_that_fails_on_one_device_leaves_nothing_on_any(models, mocks, one_layer_each, failing):
    seen = []
    mocks[failing].inject("write", RuntimeError, after=2)
    with pytest.raises(gpucore.DriverError, match=f"mock:{failing}") as failure:
        LLM.load(models["dense"], mocks)
    assert failure.value and [device.allocated for device in mocks] == [0, 0, 0]
    LLM.load(models["dense"], mocks, progress=lambda *figures: seen.append(figures)).close()
    assert seen == sorted(seen) and {total for _, total in seen} == {seen[-1][0]}


@pytest.mark.parametrize("lost", range(3))
def test_a_lost_device_fails_the_model_by_name(models, mocks, one_layer_each, lost):
    with LLM.load(models["dense"], mocks) as llm:
        next(reply := llm.generate(PROMPT, max_tokens=30, ignore_eos=True))
        mocks[lost].inject("write", lambda: gpucore.DeviceLost("an illegal address"))
        with pytest.raises(gpucore.DeviceLost):
            reply.wait()
        for use in llm.generate("hi").wait, llm.check_residency:
            with pytest.raises(gpucore.DeviceLost, match=f"mock:{lost}"):
                use()
        llm.check_residency(mocks[lost - 1])
    assert mocks[lost - 1].memory().used == 0


def test_the_command_line_splits(models, mocks, one_layer_each):
    arguments = ["generate", str(models["dense"]), "hi", "-n", "2", "--json", "--device", "cpu+mock:1"]
    result = CliRunner().invoke(main, arguments)
    assert json.loads(result.stdout)["device"] == "mock:1+cpu:0" and "on mock:1 for layers 1 to 2" in result.stderr
    result = CliRunner().invoke(main, ["serve", str(models["dense"]), "--device", "cpu+mock:1"])
    assert result.exit_code == gpucore.MockDevice.code


def test_health_reports_each_device(models, one_layer_each, monkeypatch):
    serve, ask = pytest.importorskip("gpucore.serve"), pytest.importorskip("support.serving").ask
    card = plain_device("discrete")
    with LLM.load(models["dense"], [card, "cpu"], context=64) as llm, serve.Server(port=0).running(llm) as server:
        status, report = ask(server.port, "/health")
        assert status == 200 and [device["id"] for device in report["devices"]] == ["plain:0", "cpu:0"]
        monkeypatch.setattr(llm.devices[1], "problem", gpucore.DeviceLost("gone"))
        status, report = ask(server.port, "/health")
    parts = [(part["device"], part["layers"], part["resident"]) for part in report["models"][0]["parts"]]
    assert status == 503 and parts == [("cpu:0", [0, 0], False), ("plain:0", [1, 2], True)]
