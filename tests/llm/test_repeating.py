"""A greedy prompt gives the same tokens and log-probabilities again, to the last bit, whatever the cache holds."""

import itertools
import sys

import pytest

from gpucore.llm import LLM
from support.decoders import ids_of, plain_device, random_ids

GREEDY = {"max_tokens": 45, "ignore_eos": True}


def evict(llm, tokens, seed):
    llm.generate(random_ids(tokens, seed), max_tokens=1).wait()


@pytest.mark.parametrize("company", [0, 5])
@pytest.mark.parametrize(("family", "types"), [("llama", "Q4_K_M"), ("gemma3", "F16")])
def test_a_later_turn_repeats_after_its_pages_were_evicted(tiny, device, family, types, company):
    with LLM.load(tiny(family, types, max_position_embeddings=1024), device, cache_tokens=1024) as llm:
        prompt = random_ids(300)
        others = [random_ids(7 + seed, 50 + seed) for seed in range(company)]
        prompt += ids_of(llm.generate_batch([*others, prompt], **GREEDY)[-1].tokens) + random_ids(30, seed=1)
        prompt += ids_of(llm.generate(prompt, **GREEDY)) + random_ids(11, seed=2)
        first = llm.generate(prompt, **GREEDY).wait()
        cached = [first.cached_tokens]
        for tokens in (1, 680, 850, 1024):
            evict(llm, tokens, seed=tokens)
            again = llm.generate(prompt, **GREEDY).wait()
            assert again.tokens == first.tokens
            cached.append(again.cached_tokens)
        assert cached[0] == cached[1] > cached[2] > cached[3] > cached[4] == 0


def test_a_prompt_repeats_after_its_start_was_computed_in_another_way(tiny, device):
    with LLM.load(tiny(types="Q4_K_M"), device, cache_tokens=512) as llm:
        prompt = random_ids(20)
        prompt += ids_of(llm.generate(prompt, max_tokens=140, ignore_eos=True))
        evict(llm, 512, seed=1)
        first = list(llm.generate(prompt, **GREEDY))
        evict(llm, 512, seed=2)
        assert ids_of(llm.generate(prompt[:20], max_tokens=140, ignore_eos=True)) == prompt[20:]
        assert list(llm.generate(prompt, **GREEDY)) == first


@pytest.mark.parametrize("kind", ["cpu", "discrete"])
def test_an_interrupt_at_any_line_of_taking_a_token_leaves_no_gap(tiny, kind):
    def interrupt(frame, event, _):
        if not frame.f_code.co_filename.endswith(
            ("scheduler.py", "request.py", "streaming.py", "queue.py", "pages.py")
        ):
            return None
        if event == "line" and next(lines) == at:
            raise KeyboardInterrupt
        return interrupt

    options = {"max_tokens": 3, "temperature": 2, "seed": 3, "ignore_eos": True, "stop": "never"}
    with LLM.load(tiny("smollm", "F32", num_hidden_layers=1), plain_device(kind)) as llm:
        wanted = [(ids_of(each.tokens), each.text) for each in llm.generate_batch(["a b", "c d"], **options)]
        for at in itertools.count(0, 3):  # noqa: B007
            generations, lines = [llm.generate(prompt, **options) for prompt in ("a b", "c d")], itertools.count()
            sys.settrace(interrupt)
            try:
                generations[0].wait()
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            assert [(ids_of(each.wait().tokens), each.text) for each in generations] == wanted
        assert at > 300
