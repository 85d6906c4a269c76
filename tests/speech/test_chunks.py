import numpy as np
import pytest

import shardmill
from shardmill import UsageError
from shardmill.kinds import speech
from shardmill.kinds.speech.chunks import chunk_intervals
from shardmill.kinds.speech.settings import ChunkSettings
from speech.making import reasons


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (25, {}, [(0, 10), (10, 20), (15, 25)]),
        (25, {"tail": "keep"}, [(0, 10), (10, 20), (20, 25)]),
        (25, {"tail": "keep", "min_frames": 6}, [(0, 10), (10, 20)]),
        (25, {"tail": "drop"}, [(0, 10), (10, 20)]),
        (16, {"tail": "keep", "overlap": 4}, [(0, 10), (6, 16)]),
        (17, {"tail": "keep", "overlap": 4}, [(0, 10), (6, 16), (12, 17)]),
        (7, {}, [(0, 7)]),
        (7, {"min_frames": 8}, []),
        (7, {"tail": "drop"}, []),
    ],
)
def test_the_rules_for_the_tail(count, options, expected):
    assert chunk_intervals(count, ChunkSettings(frames=10, **options)) == expected


def test_chunks_are_stretches_of_their_parents(utterances, tmp_path):
    result = speech.slice_chunks(utterances.path, tmp_path, frames=70, overlap=20, tail="drop", jobs=1)
    assert reasons(result) == {"11-7-0000": "60 frames are too few for a chunk of 70"}
    chunk = shardmill.open(tmp_path)["12-7-0002/1"]
    assert (chunk["parent"], chunk["speaker"], chunk["interval"].tolist()) == ("12-7-0002", "12", [50, 120])
    np.testing.assert_array_equal(chunk["features"], utterances["12-7-0002"]["features"][50:120])
    assert "text" not in chunk


@pytest.mark.parametrize("options", [{"overlap": 400}, {"min_frames": 401}])
def test_parameters_at_odds_are_refused(options, utterances, tmp_path):
    with pytest.raises(UsageError, match=r"--frames \(400\)"):
        speech.slice_chunks(utterances.path, tmp_path, **options)
