import pytest

from loading.numbered import write_numbered


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("loading") / "numbered")
