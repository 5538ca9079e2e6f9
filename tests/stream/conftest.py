import pytest

from emu_gen.stream.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def real_tokenizer(real_vocabulary):
    return Tokenizer.from_file(real_vocabulary)
