"""The checks that every family of decoders passes. A test file sets `TestName = checks_of({"name": Case(...)})`."""

import functools

import numpy as np
import pytest

from gpucore.llm import LLM
from support.checkpoints import reference_of, write_checkpoint, write_twin
from support.decoders import allowed_kl, ids_of, load_offloaded, log_softmax, plain_device, random_ids
from support.llama_cpp import convert, ids_and_logits, llama_cpp

IDS = random_ids(140)  # past two pages, and as many chunks of a recurrence
_PROMPT, _STEPS = 124, 8  # the steps cross into a page
_TEXT = " ".join("".join(chr(97 + index % 26) for index in random_ids(4, seed)) for seed in range(40))


class Files:
    """A case's files, each written when it is first needed."""

    def __init__(self, case, root):
        self.case, self.root, self.folder = case, root, root / "model"
        self.model = write_checkpoint(case, self.folder)
        self.reference = reference_of(self.model, IDS)

    @functools.cached_property
    def converted(self):
        return convert(self.folder, self.root / "converted.gguf", *self.case.converter)

    @functools.cached_property
    def quantised(self):
        llama_cpp("quantize", self.converted, path := self.root / "quantised.gguf", self.case.quantisation, 1)
        return path

    def load(self, path, device=None):
        """With no device, the NumPy definitions run."""
        return LLM.load(path, device or plain_device(), **{"max_sequences": 32, **self.case.load})

    def logits(self, path, ids=IDS, device=None):
        with self.load(path, device) as llm:
            return llm.logits(ids)


def kl_by_token(reference, logits):
    p, q = log_softmax(reference), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(-1)


def assert_matches(reference, logits, limit):
    """A token is let off only if a router of the reference had a near tie there."""
    assert reference.clear.mean() > 0.5
    assert (kl := kl_by_token(reference.logits, logits)[reference.clear].mean()) < limit, f"the KL is {kl:.3g}"


def assert_steps_match(files, prompt, tokens, limit):
    ids = prompt + ids_of(tokens)
    reference, rows = reference_of(files.model, ids[:-1]), np.arange(len(prompt), len(ids)) - 1
    errors = log_softmax(reference.logits)[rows, ids[len(prompt) :]] - [token.logprob for token in tokens]
    assert np.mean(errors[reference.clear[rows]] ** 2) / 2 < limit, f"the log-probabilities are out by {errors}"


def assert_matches_offloaded(files, device):
    """Its feed-forward weights are streamed for the prompt, and the CPU multiplies the steps."""
    with load_offloaded(files.folder, device, **files.case.load) as llm:
        tokens = list(llm.generate(IDS[:_PROMPT], max_tokens=4, temperature=0, ignore_eos=True))
        assert_steps_match(files, IDS[:_PROMPT], tokens, allowed_kl(device, "F32"))


def checks_of(cases):
    """A class of tests for cases by name."""

    class Checks:
        @pytest.fixture(scope="class", params=list(cases))
        @staticmethod
        def files(request, tmp_path_factory):
            return Files(cases[request.param], tmp_path_factory.mktemp("family"))

        def test_the_definitions_match_transformers(self, files):
            assert_matches(files.reference, files.logits(files.folder), 1e-6)

        def test_its_gguf_twin_matches_transformers(self, files):
            if not files.case.twin:
                pytest.skip("only the converter writes this case as GGUF")
            path = write_twin(files.case, files.folder, files.root / "twin.gguf")
            assert_matches(files.reference, files.logits(path), 1e-6)

        def test_whole_stepped_and_resumed_runs_match_transformers(self, files, device):
            limit, prompt = allowed_kl(device, "F32"), IDS[:_PROMPT]
            # With a seed, a GPU would reuse no prefix as short as this.
            options = {"max_tokens": _STEPS, "temperature": 0, "repetition_penalty": 5, "ignore_eos": True}
            with files.load(files.folder, device) as llm:
                first = list(llm.generate(prompt, **options))
                assert_steps_match(files, prompt, first, limit)
                longer = prompt + ids_of(first) + IDS[:5]  # as the next turn of a chat
                resumed = llm.generate(longer, **options)
                assert_steps_match(files, longer, list(resumed), limit)
                assert resumed.cached_tokens > 0
                assert_matches(files.reference, llm.logits(IDS), limit)

        def test_it_matches_with_its_feed_forward_weights_on_the_host(self, files):
            assert_matches_offloaded(files, plain_device("discrete"))

        def test_it_matches_when_offloaded_from_cuda(self, files, cuda):
            assert_matches_offloaded(files, cuda)

        @pytest.mark.slow
        def test_the_converters_file_matches_transformers(self, files):
            assert_matches(files.reference, files.logits(files.converted), 1e-6)

        @pytest.mark.slow
        @pytest.mark.parametrize(("kind", "limit"), [("converted", 1e-4), ("quantised", 5e-3)])
        def test_llama_cpp_agrees(self, files, kind, limit):
            if files.case.unlike_llama_cpp:
                pytest.skip(files.case.unlike_llama_cpp)
            with files.load(path := getattr(files, kind)) as llm:
                ids, theirs = ids_and_logits(path, _TEXT, llm.context)
                assert ids == llm.tokenizer.encode(_TEXT, add_special=True)
                kl = kl_by_token(llm.logits(ids), theirs)
            assert np.median(kl) < limit, f"the median KL is {np.median(kl):.3g}"  # its int8 flips some routers

        @pytest.mark.slow
        def test_the_quantised_file_matches_the_definitions(self, files, device):
            kl = kl_by_token(files.logits(files.quantised), files.logits(files.quantised, device=device))
            typical = kl.mean() if files.reference.clear.all() else np.median(kl)
            assert typical < allowed_kl(device, files.case.quantisation), f"the KL is {typical:.3g}"

    return Checks
