"""A constraint with no grammar behind it, for testing the engine."""

import numpy as np

from gpucore.llm import Generation, Options
from gpucore.llm.request import Sequence


class Residues:
    """Allows only the ids that follow the last one, modulo 7."""

    def __init__(self, fails_after=None):
        self.fails_after = fails_after
        self.reset()

    def write_mask(self, out):
        if len(self.ids) == self.fails_after:
            raise ValueError("no way on")
        last = self.ids[-1] if self.ids else -1
        out[:] = np.packbits(np.arange(32 * len(out)) % 7 == (last + 1) % 7, bitorder="little").view(np.uint32)

    def advance(self, token):
        self.ids.append(token)

    def rollback(self, count):
        del self.ids[-count:]

    def reset(self):
        self.ids = []


def constrained(llm, prompt, constraint, **options):
    options = Options(ignore_eos=True, **options)
    return Generation(llm._engine, Sequence(list(prompt), options, llm.tokenizer, llm.context, constraint))
