import pytest

from captions import synthetic
from shardmill.kinds.captions import build_vocab, preprocess


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The invented corpus, its dataset `videos`, and `words.json` of every training word. Only read it."""
    root = tmp_path_factory.mktemp("captions")
    options = synthetic.write_corpus(root)
    preprocess([root / "train.json", root / "val.json"], root / "videos", **options)
    build_vocab(root / "train.json", root / "words.json", min_word_count=0, stream_tokens=True)
    return root
