import hashlib
import sys
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from loading.numbered import write_numbered


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # The CUDA tests must run on a bare machine. Reading never checks a checksum, so any will do.
        if not find_spec("xxhash"):
            patch.setitem(sys.modules, "xxhash", SimpleNamespace(xxh3_128=partial(hashlib.blake2b, digest_size=16)))
        return write_numbered(tmp_path_factory.mktemp("loading") / "numbered")
