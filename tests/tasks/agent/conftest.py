import pytest

from tests.templates import tokenizer_with


@pytest.fixture(scope="package")
def qwen(tmp_path_factory):
    return tokenizer_with("qwen3", tmp_path_factory.mktemp("qwen3"))
