"""Plain HTTP clients for a server on this machine, and `gpucore serve` as a child process."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time


def openai_client(server):
    """A proxy in the environment must not get its requests."""
    import openai

    plain = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=plain)


def connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120))


def send(connection, path, body=None, **headers):
    """A POST if there is a body. A dict goes as JSON."""
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)


def ask(port, path, body=None, **headers):
    """The status, and the JSON that came with it."""
    with connect(port) as connection:
        send(connection, path, body, **headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def events(response):
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


def stream(port, body):
    """The text of a streamed completion, and its count of tokens."""
    with connect(port) as connection:
        send(connection, "/v1/completions", body | {"stream": True, "stream_options": {"include_usage": True}})
        *chunks, last = events(connection.getresponse())
    return "".join(chunk["choices"][0]["text"] for chunk in chunks), last["usage"]["completion_tokens"]


def metric(port, name, **headers):
    """The sum of the samples whose lines start with `name`."""
    with connect(port) as connection:
        send(connection, "/metrics", **headers)
        lines = connection.getresponse().read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def serve_command(*arguments, **environment):
    """Yields the process, once it listens, and its port."""
    command = [sys.executable, "-m", "gpucore", "serve", "--port", "0", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | {"GPUCORE_API_KEY": ""} | environment
    with subprocess.Popen(command, text=True, env=environment, **pipes) as process:
        try:
            ready = re.search(r":(\d+)/v1$", process.stdout.readline())
            assert ready, process.stderr.read()
            yield process, int(ready[1])
        finally:
            process.kill()
