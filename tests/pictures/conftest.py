import pytest

from pictures.generated import AWKWARD, make_all


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """Datasets of all kinds, with awkward text in their folders' names, keys, classes, units and sentences."""
    return make_all(tmp_path_factory.mktemp("pictures"), AWKWARD)
