"""Scans, sorts and extremes, beside torch on a GPU and NumPy on a processor."""

import functools
import importlib

import numpy as np
from harness import Row, seconds

from gpucore import ops

NUMPY = {"cumsum": np.cumsum, "sort": np.sort, "argsort": functools.partial(np.argsort, kind="stable")}
NUMPY |= {"max": np.max, "argmax": np.argmax}


def rows(device, peers):
    on_gpu = device.info.kind != "cpu"
    size = 10**8 if on_gpu else 10**7
    values = np.random.default_rng(0).standard_normal(size, np.float32)
    torch = importlib.import_module("torch") if on_gpu and peers else None
    for length in (32, 1000, size):
        host = values.reshape(-1, length)
        x, tensor = device.asarray(host), torch and torch.from_numpy(host).cuda()
        for name, numpy in NUMPY.items():
            op, finish = ops.table[name], torch.cuda.synchronize if torch else device.synchronize
            out = op(x, -1)
            if length < size:
                np.testing.assert_allclose(out[:9].numpy(), numpy(host[:9], -1), atol=1e-3)
            calls = [functools.partial(op, x, -1, out=out)]
            if torch:
                settings = {"stable": True} if name == "argsort" else {}
                calls.append(
                    functools.partial(
                        getattr(torch, name.replace("max", "amax", name == "max")), tensor, dim=-1, **settings
                    )
                )
            elif not on_gpu:
                calls.append(functools.partial(numpy, host, -1))
            times = [1e3 * seconds(call, rounds=3, finish=finish, pick=min) for call in calls]
            job = f"{name}, float32 [{len(host):,}, {length:,}]"
            yield Row(job, "ms", times[0], None, "torch" if on_gpu else "NumPy", times[1] if times[1:] else None, 1)
