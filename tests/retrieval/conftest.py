import pytest

from tests.retrieval.collection import WORDS, prose
from tests.support import SPECIALS, Workspace


@pytest.fixture(scope="session")
def retriever(tmp_path_factory):
    """The checkpoint of a tiny retriever with one tower, after a single step."""
    space = Workspace(tmp_path_factory.mktemp("retriever"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(space.folder)
        space.write("vocab.txt", "\n".join([*SPECIALS, *WORDS, "!", "?"]))
        space.write("corpus.txt", prose(0, 30))
        space.config("ict/tiny")
        space.run("preprocess --vocab_path vocab.txt --data_processor ict --seq_length 32 --corpus_path corpus.txt")
        space.run("pretrain --config_path config.json --batch_size 4 --total_steps 1 --output_model_path ict")
    return space.folder / "ict-1"
