import json
import os

import pytest
from click.testing import CliRunner

pytest.importorskip("gguf")
pytest.importorskip("jinja2")
pytest.importorskip("tokenizers")

from gpucore.cli import main
from gpucore.llm import LLM
from support.gguf_models import write_random
from support.hf_decoders import write_decoder_folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_random(tmp_path_factory.mktemp("model") / "m.gguf", "llama", "Q8_0"))


def run(*args, **settings):
    return CliRunner().invoke(main, [*args, "--device", "cpu"], **settings)


def printed(result):
    """Unlike `result.stdout`, with any carriage return that the model wrote."""
    return result.stdout_bytes.decode().replace(os.linesep, "\n")


def test_generate_prints_the_text_alone_on_standard_output(model):
    wanted = LLM.load(model, "cpu").generate("hello", max_tokens=9, temperature=0.8, seed=2).wait().text
    options = "-n", "9", "-t", "0.8", "--seed", "2"
    result = run("generate", model, "hello", *options)
    assert printed(result) == wanted + "\n"
    assert "weights" in result.stderr and "tokens/s" in result.stderr
    report = json.loads(run("generate", model, "-", *options, "--json", input="hello").stdout)
    assert (report["text"], report["completion_tokens"], report["finish_reason"]) == (wanted, 9, "length")


def test_reasoning_goes_to_standard_error(tmp_path):
    template = {"tokenizer.chat_template": "{# </think> #}{{ messages[-1].content }}<think>"}
    model = str(write_random(tmp_path / "m.gguf", "llama", metadata=template))
    thought = LLM.load(model, "cpu").chat([{"role": "user", "content": "hi"}], max_tokens=6).reasoning
    result = run("generate", model, "hi", "--chat", "-n", "6")
    assert thought and thought.encode() in result.stderr_bytes and result.stdout == "\n"
    assert json.loads(run("generate", model, "hi", "--chat", "-n", "6", "--json").stdout)["reasoning"] == thought


def test_a_folder_replies_as_its_twin_in_gguf(tmp_path):
    twins = write_decoder_folder(tmp_path / "m", "llama"), write_random(tmp_path / "m.gguf", "llama")
    from_folder, from_gguf = (run("chat", str(model), "-n", "5", input="hi\n").stdout for model in twins)
    assert from_folder == from_gguf != ""


@pytest.mark.parametrize(
    "line",
    [
        "generate {model} hi",
        "chat {model}",
        "embed {model} {texts} -o {texts}.npy",
        "search {texts} --query a --model {model}",
        "validate {model}",
        "validate {model} --write-golden {texts}.json",
    ],
)
def test_a_revision_reaches_the_loader(model, tmp_path, line):
    (texts := tmp_path / "texts.txt").write_text("a line\n")
    result = run(*(word.format(model=model, texts=texts) for word in line.split()), "--revision", "v1")
    assert "revision is for hub names" in result.stderr


def test_chat_keeps_the_conversation_until_it_is_cleared(model):
    first, llm = [{"role": "user", "content": "hi"}], LLM.load(model, "cpu")
    reply = llm.chat(first, max_tokens=5).wait().text
    second = [*first, {"role": "assistant", "content": reply}, {"role": "user", "content": "more"}]
    wanted = [reply, llm.chat(second, max_tokens=5).wait().text, reply, ""]
    assert printed(run("chat", model, "-n", "5", input="hi\n\nmore\n/clear\nhi\n")) == "\n".join(wanted)
    assert printed(run("generate", model, "hi", "--chat", "-n", "5")) == reply + "\n"


def test_a_system_message_implies_chat(model):
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}]
    wanted = LLM.load(model, "cpu").chat(messages, max_tokens=5).wait()
    report = json.loads(run("generate", model, "hi", "--system", "be brief", "-n", "5", "--json").stdout)
    assert (report["text"], report["prompt_tokens"]) == (wanted.text, wanted.prompt_tokens)


def test_a_chat_model_that_says_nothing_points_to_chat(model):
    spoken = run("generate", model, "hello", "-n", "5")
    assert "--chat" not in spoken.stderr
    assert "try --chat" in run("generate", model, "hello", "--stop", spoken.stdout[0]).stderr


def test_a_raw_prompts_special_tokens_count_unless_told_not_to(model):
    def count(*flags):
        return json.loads(run("generate", model, prompt, "-n", "1", "--json", *flags).stdout)["prompt_tokens"]

    llm, prompt = LLM.load(model, "cpu"), "<|im_start|>hi"
    parsed, plain = (llm.generate(prompt, max_tokens=1, parse_special=each).wait() for each in (True, False))
    assert count() == parsed.prompt_tokens < plain.prompt_tokens == count("--no-parse-special")


def test_standard_input_is_read_by_its_mark_or_its_encoding(model):
    for verb in (["generate", model, "-"], ["chat", model]):
        wanted = run(*verb, "-n", "5", input="café".encode()).stdout_bytes
        assert run(*verb, "-n", "5", input="café".encode("utf-16")).stdout_bytes == wanted
        assert run(*verb, "-n", "5", "--encoding", "cp1252", input=b"caf\xe9").stdout_bytes == wanted
        assert "--encoding" in run(*verb, input=b"caf\xe9").stderr


def test_errors_exit_with_their_codes(model):
    assert run("generate", "absent.gguf", "hi").exit_code == 101
    assert run("generate", model, "hi", "--top-p", "2").exit_code == 122
    assert run("generate", model, "-", input=b"caf\xe9").exit_code == 122
    assert run("chat", model, input=b"caf\xe9\n").exit_code == 122
    result = run("chat", model, "--context", "8", input="a long message\n")
    assert result.exit_code == 122 and "context holds 8" in result.stderr
