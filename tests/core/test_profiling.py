import collections
import json
import multiprocessing
import sys
import threading

import numpy as np
import pytest

import gpucore
from gpucore import ops
from gpucore.core import profiling, staging, tracing
from gpucore.core.buffer import fill_buffers
from gpucore.search import Index

COUNT = gpucore.Kernel("KERNEL void count(GLOBAL int* x) { if (blockIdx.x + threadIdx.x == 0) x[0] += 1; }")


def roots(profile):
    return [(record.kind, record.name) for record in profile.records if not record.depth]


@pytest.fixture
def clock(mock, monkeypatch):
    """The mock's time, which passes only when a test moves it."""
    now, mark = [0.0], mock.raw_mark
    monkeypatch.setattr(mock, "raw_mark", lambda timed: now[0] if timed else mark(timed))

    def advance(seconds):
        now[0] += seconds

    return advance


def test_ops_and_copies_are_recorded_in_order_with_kernels_under_their_ops(device):
    with gpucore.profile() as profile:
        x = device.asarray(np.ones((64, 64), np.float32))
        y = ops.softmax(ops.add(x, x))
        x.copy_from(y)
        y.fill_bytes(0)
        assert x.numpy()[0, 0] == 1 / 64
    copies = [("copy", name) for name in ("device to device", "fill", "device to host")]
    assert roots(profile) == [("copy", "host to device"), ("op", "add"), ("op", "softmax"), *copies]
    for record in profile.records:
        assert record.device == device.id and record.start <= record.end and record.seconds > 0
        assert record.nbytes == (x.nbytes if record.kind == "copy" else 0)
        assert [child.kind for child in record.children] == ["kernel"] * (record.kind == "op")
    assert not tracing.watchers


def test_an_ops_time_is_its_steps_without_the_hosts_gaps(mock, clock):
    op = ops.Op("two_steps", lambda x: x, lambda x: ops.Spec(x.shape, x.dtype))

    def first():
        clock(2)

    @op.implement(backend="mock")
    def run(x, out):
        mock.submit(first)
        clock(10)
        mock.submit(lambda: clock(3))

    x = mock.empty(1)
    try:
        with gpucore.profile() as profile:
            op(x)
            op(x)
    finally:
        del ops.table._ops["two_steps"]
    whole, one, other = profile.records[:3]
    assert (whole.seconds, whole.end - whole.start, whole.children) == (5, pytest.approx(15), (one, other))
    assert [line.split() for line in str(profile).splitlines()] == [
        ["mock:0", "kind", "calls", "total", "mean", "share", "GB/s"],
        ["two_steps", "op", "2", "10.00", "s", "5.00", "s", "100.0%"],
        ["two_steps", "kernel", "2", "6.00", "s", "3.00", "s", "60.0%"],
        ["first", "kernel", "2", "4.00", "s", "2.00", "s", "40.0%"],
        ["all", "10.00", "s"],
    ]


def test_a_graph_recorded_earlier_shows_its_ops_at_each_replay_or_is_timed_whole(device):
    x = device.zeros(8)
    with device.record() as inner:
        ops.add(x, 1, out=x)
    with gpucore.profile() as recording, device.record() as graph:
        inner.replay()
        inner.replay()
    with gpucore.profile() as expanded:
        graph.replay()
        graph.replay()
    with gpucore.profile(expand_graphs=False) as whole:
        graph.replay()
    assert x.numpy()[0] == 6 and recording.records == ()
    assert roots(expanded) == [("graph", "replay")] * 2
    assert [record.name for record in expanded.records if record.kind == "op"] == ["add"] * 4
    assert str(expanded).splitlines()[1].split()[:3] == ["add", "op", "4"]
    assert [(record.kind, record.children) for record in whole.records] == [("graph", ())]


def test_a_kernel_has_its_name_and_old_marks_are_let_go(kernel_device, monkeypatch):
    monkeypatch.setattr(profiling, "_MAX_PENDING", 8)
    x = kernel_device.zeros(1, "int32")
    with gpucore.profile() as profile:
        for _ in range(30):
            COUNT(x, threads=1)
            assert all(len(log._pending) < 8 for log in profile._logs.values())
    assert roots(profile) == [("kernel", "count")] * 30 and x.numpy()[0] == 30


def test_threads_of_one_name_do_not_share_a_lane(tmp_path):
    x, together = gpucore.pick("cpu").zeros(4), threading.Barrier(2)

    def work():
        ops.add(x, x)
        together.wait(30)

    with gpucore.profile() as profile:
        threads = [threading.Thread(target=work, name="worker") for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["tid"] for event in events if event["ph"] == "X"}) == 2


def test_threads_and_streams_each_get_a_lane_in_a_well_nested_trace(device, tmp_path):
    def work(stream):
        x = device.zeros(8)
        with stream or device:
            for _ in range(20):
                ops.add(x, 1, out=x)

    streams = [None, None, device.stream()]
    with gpucore.profile() as profile:
        threads = [threading.Thread(target=work, args=[each], name=f'"{n}"') for n, each in enumerate(streams)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    calls = collections.Counter((record.thread, record.stream) for record in profile.records if record.kind == "op")
    assert calls == {('"0"', 0): 20, ('"1"', 0): 20, ('"2"', int(device.supports("streams"))): 20}

    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {device.id, 'stream 0, "0"'} <= {event["args"]["name"] for event in events if event["ph"] == "M"}
    open_until = collections.defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        start, ends = round(event["ts"] * 1000), open_until[event["tid"]]
        while ends and ends[-1] <= start:
            ends.pop()
        assert len(ends) == (event["cat"] == "kernel")
        ends.append(start + round(event["dur"] * 1000))
        assert ends[-1] <= ends[0]


def test_a_staged_copy_counts_once_and_keeps_its_sources_error(device):
    buffer, small = device.allocate(staging.STAGED), device.zeros(1)
    with gpucore.profile() as profile:
        fill_buffers(device, [(buffer, 0, buffer.nbytes, lambda out, at: out.fill(small.numpy()[0]))])
        with pytest.raises(ZeroDivisionError):
            fill_buffers(device, [(buffer, 0, 1, lambda out, at: 1 / 0)])
    assert (profile.records[0].name, profile.records[0].nbytes) == ("host to device", buffer.nbytes)
    assert len(profile.records) == 2


def test_it_keeps_no_memory_in_use(device, used):
    with gpucore.profile():
        ops.add(device.zeros(1 << 16), 1)
        assert used() == 0


def test_a_search_gives_the_same_hits_within_it(device):
    vectors = np.random.default_rng(0).standard_normal((500, 32), np.float32)
    index = Index(vectors, device=device)
    with gpucore.profile() as profile:
        for row in range(4):  # the later ones are replayed
            assert index.search(vectors[row], k=3)[1].ravel()[0] == row
    assert sum(record.kind == "op" and record.name == "similarity" for record in profile.records) == 4


def test_embedding_gives_the_same_vectors_within_it(device, tmp_path):
    pytest.importorskip("tokenizers")
    from gpucore.embedding import Embedder
    from support.encoder_models import write_model

    write_model(tmp_path, layers=2)
    embedder, texts = Embedder.load(tmp_path, device=device), ["one text", "and another"]
    wanted = [embedder.encode(texts) for _ in range(3)][-1]  # by now it is replayed
    with gpucore.profile() as profile:
        assert np.array_equal(embedder.encode(texts), wanted)
    assert sum(record.kind == "op" and record.name == "encoder_attention" for record in profile.records) == 2


def test_generation_gives_the_same_text_within_it(device, tmp_path):
    pytest.importorskip("gguf")
    from gpucore.llm import LLM
    from support.gguf_models import write_random

    with LLM.load(write_random(tmp_path / "model.gguf", "llama", "Q8_0"), device) as llm:
        wanted = llm.generate("hi", max_tokens=6, temperature=0).wait().text
        with gpucore.profile() as profile:
            assert llm.generate("hi", max_tokens=6, temperature=0).wait().text == wanted
    assert {"lookup", "linear", "attention", "sample"} <= {each.name for each in profile.records if each.kind == "op"}


def test_profiles_nest_and_an_error_leaves_what_ran(mock):
    x = mock.empty(4)
    with pytest.raises(gpucore.DriverError), gpucore.profile() as outer:
        x.fill_bytes(0)
        with gpucore.profile() as inner:
            x.numpy()
        mock.inject("fill", OSError)
        x.fill_bytes(0)
    assert (roots(outer), roots(inner)) == ([("copy", "fill"), ("copy", "device to host")], roots(outer)[1:])


def test_it_is_read_after_its_one_block():
    with gpucore.profile() as profile, pytest.raises(gpucore.InvalidArgument, match="after its `with` block"):
        print(profile)
    assert str(profile) == "No work was queued on any device."
    with pytest.raises(gpucore.InvalidArgument, match="one `with` block"), profile:
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_is_not_profiled():
    with gpucore.profile():
        child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(len(tracing.watchers)))
        child.start()
        child.join(30)
    assert child.exitcode == 0
