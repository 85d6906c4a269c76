import pytest

import shardmill
from shardmill.kinds import ecg
from shardmill.kinds.ecg.synthetic import write_corpus
from support import shared


@pytest.fixture(scope="session")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    write_corpus(folder, subjects=6, seconds=100)
    return folder


@pytest.fixture(scope="session")
def records(raw, tmp_path_factory):
    out = tmp_path_factory.mktemp("records")
    ecg.preprocess(raw, out, jobs=1)
    return out


@pytest.fixture(scope="session")
def windows(records, tmp_path_factory):
    out = tmp_path_factory.mktemp("windows")
    ecg.slice_windows(records, out, jobs=1)
    return shardmill.open(out)


@pytest.fixture(scope="session")
def cpsc(tmp_path_factory):
    out = tmp_path_factory.mktemp("cpsc")
    ecg.preprocess(shared("data/ecg/cpsc2021"), out, jobs=1)
    return shardmill.open(out)
