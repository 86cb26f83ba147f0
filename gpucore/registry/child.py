"""The program that `isolation` starts. It imports nothing of gpucore, so that a script can answer at once."""

import os
import pickle
import runpy
import sys


def main(request: str, *path: str) -> None:
    sys.path[:] = path
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print
    try:
        job = pickle.loads(bytes.fromhex(request))
        function = runpy.run_path(job)["report"] if isinstance(job, str) else job
        answer = pickle.dumps((function(), ""))
    except Exception as error:
        answer = pickle.dumps((None, f"{type(error).__name__}: {error}"))
    channel.write(answer)
    channel.flush()
    os._exit(0)  # drivers also crash and hang while they unload


if __name__ == "__main__":
    main(*sys.argv[1:])
