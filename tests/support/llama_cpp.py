"""llama.cpp's programs, from the PATH, and its converter, from the source folder that LLAMA_CPP names."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

# The converter knows pre-tokenizers by a hash of some ids, which no generated vocabulary can match.
_CONVERT = """
import sys
sys.path[:0] = sys.argv[1], sys.argv.pop(1) + "/gguf-py"
import conversion.base, convert_hf_to_gguf
pre = sys.argv.pop(1)
conversion.base.TextModel.get_vocab_base_pre = lambda self, tokenizer: pre
convert_hf_to_gguf.main()
"""


def llama_cpp(tool, *arguments):
    """What `llama-{tool}` prints. Skips the test without it."""
    if not shutil.which(f"llama-{tool}"):
        pytest.skip(f"needs llama-{tool}")
    return _output(f"llama-{tool}", *arguments)


def convert(folder, path, *options, pre="llama-bpe"):
    """Write a Hugging Face folder as a float32 GGUF file."""
    if not (source := os.environ.get("LLAMA_CPP")):
        pytest.skip("needs LLAMA_CPP, the folder of llama.cpp's source")
    _output(sys.executable, "-PBc", _CONVERT, source, pre, folder, "--outfile", path, "--outtype", "f32", *options)
    return path


def ids_and_logits(path, text, context):
    """As llama.cpp tokenises and runs a text."""
    out = Path(f"{path}.results")
    llama_cpp("results", "-m", path, "-p", text, "-o", out, "-c", context, "-t", 1, "-fa", "off")
    results = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(out).tensors}
    ids = results["tokens"].tolist()
    return ids, results["logits"].reshape(len(ids), -1)


def _output(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, errors="replace", check=False)
    assert not done.returncode, done.stderr[-3000:]
    return done.stdout + done.stderr
