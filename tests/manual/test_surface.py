"""What is public is promised: no line ever leaves surface.txt."""

from manual import surface


def test_all_that_was_promised_is_still_there():
    assert sorted(surface.pinned() - surface.current()) == []


def test_nothing_becomes_public_by_accident():
    assert sorted(surface.current() - surface.pinned()) == [], "If these are meant, run `make reference`."
