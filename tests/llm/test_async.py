import asyncio
import threading

import pytest

from gpucore import NotInitialized
from gpucore.llm import LLM, Activity
from gpucore.llm.scheduler import Scheduler
from support.decoders import ids_of

ENDLESS = {"ignore_eos": True}


def test_many_tasks_read_one_batch(tiny):
    async def read(llm, prompt):
        return [token async for token in llm.generate(prompt, max_tokens=12, **ENDLESS)]

    async def main(llm):
        return await asyncio.gather(llm.generate("a", max_tokens=12, **ENDLESS), *(read(llm, "a") for _ in range(40)))

    with LLM.load(tiny(), "cpu", max_sequences=8) as llm:
        awaited, *streamed = asyncio.run(main(llm))
    assert awaited.finish_reason == "length"
    assert all([token.index for token in tokens] == list(range(12)) for tokens in streamed)
    assert {tokens[0].id for tokens in streamed} == set(ids_of(awaited.tokens[:1]))


def test_the_loop_runs_while_the_model_works_and_cancelling_frees_the_sequence(host_llm, monkeypatch):
    working, go_on, advance = threading.Event(), threading.Event(), Scheduler.advance

    def held(scheduler):
        working.set()
        assert go_on.wait(30)
        advance(scheduler)

    async def main(reply):
        task = asyncio.ensure_future(anext(reply))
        await asyncio.to_thread(working.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        go_on.set()
        return task.cancelled()

    monkeypatch.setattr(Scheduler, "advance", held)
    reply = host_llm.generate("a", **ENDLESS)
    assert asyncio.run(main(reply))
    assert (reply.finish_reason, host_llm.activity) == ("cancelled", Activity(0, 0, 0))


def test_leaving_a_block_closes_and_a_failure_is_raised(host_llm):
    async def main():
        async with host_llm.generate("a", **ENDLESS) as reply:
            await anext(reply)
        assert reply.finish_reason == "cancelled" and [token async for token in reply] == []
        reply = host_llm.generate("a", **ENDLESS)
        host_llm.close()
        with pytest.raises(NotInitialized):
            await anext(reply)

    asyncio.run(main())


def test_the_text_of_an_unread_reply_is_the_whole_answer(host_llm):
    whole = host_llm.generate("a", max_tokens=30, **ENDLESS).wait().text
    assert whole and host_llm.generate("a", max_tokens=30, **ENDLESS).text == whole
    begun = host_llm.generate("a", max_tokens=30, **ENDLESS)
    assert (next(begun).text, begun.finish_reason) == (begun.text, None)
