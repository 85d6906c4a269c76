"""What `inspect --leaks` and `--against` print."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from shardmill.errors import counted, some
from shardmill_cli.screens.phrases import wrapped


def leak_lines(leaks: Mapping[str, Any]) -> Iterator[str]:
    findings, checked = leaks["findings"], leaks["checked"]
    by_remedy = defaultdict(list)
    for finding in findings:
        by_remedy[finding["command"], finding["advice"]].append(finding)
    for (command, advice), mended in by_remedy.items():
        # Folds leak alike, so the first stands for all.
        splits = list(dict.fromkeys(finding["split"] for finding in mended))
        for finding in mended:
            if finding["split"] == splits[0]:
                yield from _finding(finding)
        yield ""
        if splits[1:]:
            yield f"Also leaking: {some(splits[1:], 10)}."
        if command:
            yield from (f"To avoid {'this' if len(mended) == 1 else 'these'}, run", f"  {command}")
        yield from wrapped(advice, "")
    looked_for = [
        f"a shared {checked['groups']}" if checked["groups"] else "",
        f"identical content ({some(checked['content'])})" if checked["content"] else "",
        "overlapping slices" if checked["overlaps"] else "",
    ]
    if "against" in leaks:
        where = f"here and in {leaks['against']}"
    else:
        where = f"in the split{'s' * (len(leaks['splits']) > 1)} {some(leaks['splits'])}"
    yield ""
    yield from (line for note in leaks["notes"] for line in wrapped(note, "Note: "))
    yield from wrapped(f"Looked {where} for: {'; '.join(filter(None, looked_for))}.", "")
    yield f"{counted(len(findings), 'leak')} found." if findings else "No leak found."


def _finding(finding: Mapping[str, Any]) -> Iterator[str]:
    yield ""
    yield from wrapped(finding["message"], f"Leak in {finding['split']}: " if finding["split"] else "Leak: ")
    yield "  affects " + " and ".join(
        f"{counted(count, 'sample')} of {side}" for side, count in finding["samples"].items()
    )
    for pair in finding["examples"]:
        yield "  such as " + " and ".join(f"{sample['key']} ({sample['in']})" for sample in pair)
