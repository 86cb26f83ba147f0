import pytest

pytest.importorskip("gguf")
pytest.importorskip("tokenizers")
