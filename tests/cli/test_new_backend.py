import numpy as np
import pytest
from click.testing import CliRunner

from gpucore.cli import main
from support.machines import Machine


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """It has a new backend, installed with pip."""
    pytest.importorskip("pip")
    machine = Machine(tmp_path_factory.mktemp("author"))
    for command in ("gpucore new-backend Acme-Two", "pip install --no-index --no-deps --no-build-isolation ./Acme-Two"):
        done = machine.run("-m", *command.split())
        assert done.returncode == 0, done.stdout + done.stderr
    return machine


def test_it_is_short_and_runs_only_when_asked_for(machine):
    assert len((machine.root / "Acme-Two/gpucore_acme_two/__init__.py").read_text().splitlines()) <= 150
    program = "print(gpucore.pick().backend)"
    assert machine.python(program, GPUCORE_BACKEND="acme-two").stdout == "acme-two\n"
    assert machine.python(program).stdout == "cpu\n"


@pytest.mark.parametrize("tests", ["--pyargs gpucore.testing --backend acme-two", "Acme-Two/tests"])
def test_it_passes_the_contract_and_its_own_tests(machine, tests):
    done = machine.run("-m", "pytest", "-p", "no:cacheprovider", *tests.split())
    assert done.returncode == 0, done.stdout + done.stderr


def test_it_embeds_and_generates_as_the_cpu_does(machine):
    pytest.importorskip("gguf")
    pytest.importorskip("tokenizers")
    from gpucore.embedding import Embedder
    from gpucore.llm import LLM
    from support import encoder_models, gguf_models

    encoder_models.write_model(encoder := machine.root / "encoder")
    decoder = gguf_models.write_random(machine.root / "decoder.gguf", "smollm")
    program = """
        import numpy as np
        from gpucore.embedding import Embedder
        from gpucore.llm import LLM

        llm = LLM.load("decoder.gguf")
        first = next(iter(llm.generate([5, 6, 7], max_tokens=2, temperature=0))).id
        np.savez("results", Embedder.load("./encoder").encode(["some text"]), llm.logits([5, 6, 7]), first)
    """
    machine.python(program, GPUCORE_BACKEND="acme-two")
    vectors, logits, first = np.load(machine.root / "results.npz").values()
    assert encoder_models.cosines(vectors, Embedder.load(encoder, device="cpu").encode(["some text"])) > 0.999
    assert encoder_models.cosines(logits, LLM.load(decoder, device="cpu").logits([5, 6, 7])).min() > 0.999
    assert first == logits[-1].argmax()


@pytest.mark.parametrize("name", ["cuda", "kernels", "auto", "9lives", "../up", "a b", "mine"])
def test_a_bad_or_taken_name_writes_nothing(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    assert CliRunner().invoke(main, ["new-backend", name]).exit_code == 122
    assert [path.name for path in tmp_path.rglob("*")] == ["mine"]
