"""What the benchmark modules share: rows, and timing that is fair on a busy machine."""

import json
import statistics
import subprocess
import sys
import time

import attrs


@attrs.frozen
class Row:
    """One measured job. Yield it only after checking the result that was timed."""

    job: str
    unit: str  # a rate, such as "GB/s", is better higher; anything else is better lower
    ours: float
    target: float | None = None
    peer: str = ""
    theirs: float | None = None
    ratio_target: float | None = None  # where the target is a ratio to the peer

    def _gain(self, other):
        return self.ours / other if self.unit.endswith("/s") else other / self.ours

    @property
    def ratio(self):
        """How many times better than the peer."""
        return self.theirs and self._gain(self.theirs)

    @property
    def met(self):
        if self.ratio_target and self.ratio:
            return self.ratio >= self.ratio_target
        return self.target and (self.ours >= self.target if self.unit.endswith("/s") else self.ours <= self.target)


def seconds(*calls, repeat=1, rounds=7, finish=lambda: None, pick=statistics.median):
    """The time of each call, interleaved so that they all meet the same noise. `finish` waits for queued work."""
    times = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            for _ in range(repeat):
                call()
            finish()
            taken.append((time.perf_counter() - start) / repeat)
    results = [pick(taken[1:]) for taken in times]  # the first round warms up
    return results if len(calls) > 1 else results[0]


def best(*calls, repeat=1, rounds=7):
    """For the CPU: the shortest time of each call. The pause lets the threads of the one before stop spinning."""
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, taken in zip(calls, times, strict=True):
            time.sleep(0.15)
            taken.append(seconds(call, rounds=repeat, pick=min))
    return [min(taken) for taken in times]


def process(code, env=None):
    """A call that runs `code` in a new interpreter."""
    return lambda: subprocess.run([sys.executable, "-P", "-c", code], check=True, env=env, stdout=subprocess.DEVNULL)


def llama_bench(path, *options):
    """llama.cpp's tokens a second, with flash attention, for each test that `options` ask of its `llama-bench`."""
    command = ["llama-bench", "-m", path, "-fa", "1", "-o", "json", *map(str, options)]
    tests = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    rates = ((test["n_prompt"], test["n_gen"], test["n_depth"], max(test["samples_ts"])) for test in tests)
    return {tuple(test): rate for *test, rate in sorted(rates)}  # the best of each comes last


def llama_batched_bench(path, sizes, steps):
    """llama.cpp's tokens a second when decoding batches of these sizes. Each runs twice, and the better counts."""
    batches = ",".join(map(str, [*sizes, *sizes]))
    options = "-fa", "on", "-c", 8192, "-npp", 8, "-ntg", steps, "-npl", batches, "--output-format", "jsonl"
    done = subprocess.run(["llama-batched-bench", "-m", path, *map(str, options)], check=True, capture_output=True)
    tests = (json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{"))
    return dict(sorted((test["pl"], test["speed_tg"]) for test in tests))
