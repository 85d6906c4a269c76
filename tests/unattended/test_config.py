"""`--config`, for every command and as people write it."""

import json

import pytest
import typer

import shardmill
from shardmill import UsageError
from shardmill.kinds.ecg.settings import RecordSettings, RrSettings
from shardmill.pipeline.options import BuildOptions
from shardmill.settings import parameters
from shardmill_cli.config import config_options
from shardmill_cli.main import make_app
from unattended import corpora, forked
from unattended.test_environments import documented


def _commands(group, above=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, (*above, name))
        else:
            yield " ".join((*above, name)), command


APP = typer.main.get_command(make_app())
COMMANDS = dict(_commands(APP))


def options_in(text, folder, words="preprocess ecg", settings=RecordSettings):
    (folder / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return config_options(str(folder / "c.yaml"), words, {**parameters(settings), **parameters(BuildOptions)})


@pytest.mark.parametrize("words", COMMANDS)
def test_every_flag_of_every_command_is_a_name_in_its_section(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = COMMANDS[words].params
    arguments = ["absent" for one in given if one.param_type_name == "argument"]
    names = [one.opts[0][2:] for one in given if one.param_type_name == "option" and one.name != "config"]
    (tmp_path / "c.yaml").write_text(f"{words}:\n" + "".join(f"  {name}:\n" for name in [*names, "quite"]))
    with pytest.raises(UsageError, match=f"c.yaml: `{words}` has no parameter quite. Did you mean quiet"):
        APP([*words.split(), *arguments, "--config", "c.yaml"], standalone_mode=False)


def test_one_file_drives_a_chain(tmp_path):
    corpora.write_sources("ecg", tmp_path, corpora.first(4))
    (tmp_path / "c.yaml").write_text(
        "preprocess:\n  limit: 3\n  jobs: 1\nsplit:\n  name: 007\n  ratios: [70, 30]\n  stratify: none\n"
        "slice:\n  jobs: 1\n  rr: {input_len: 7}\ninspect:\n  json: yes\n"
    )
    for words in ("preprocess ecg raw records", "split records", "slice rr records rr", "inspect rr"):
        ended = forked.run([*words.split(), "--config", "c.yaml"], tmp_path)
    report = json.loads(ended.stdout)
    assert (report["recipe"]["parameters"]["input_len"], list(report["splits"])) == (7, ["007"])
    assert len(shardmill.open(tmp_path / "records", "007/train")) == 2


def test_the_documented_file(tmp_path):
    assert options_in(documented("yaml"), tmp_path) == {"min_age": "10m", "filter_band": ["0.5", "45"]}
    assert options_in(documented("yaml"), tmp_path, "slice rr", RrSettings) == {"shard_size": "64MB", "input_len": "20"}


_CLEAN = "preprocess:\n  jobs: 2\n  annotator: no\n"


@pytest.mark.parametrize(
    "text",
    [
        _CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        _CLEAN.encode("utf-16"),
        f"# nightly\n---\n\n{_CLEAN}\n...\n",
        f"{_CLEAN}---\n",
        _CLEAN.replace(" ", "\xa0"),
        "Preprocess ECG:\n    --Jobs: '2'  \n    ANNOTATOR: no # not false\n",
        "preprocess:\n  jobs: 9\n  ecg:\n    jobs: 2\n    annotator: no\n    limit:\n",
        "slice: &shared\n  jobs: 2\npreprocess:\n  <<: *shared\n  annotator: no\n",
        '{"preprocess": {"jobs": 2, "annotator": "no"}}',
    ],
)
def test_other_ways_to_write_it(text, tmp_path):
    assert options_in(text, tmp_path) == {"jobs": "2", "annotator": "no"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("preproces:\n  jobs: 2", "Did you mean preprocess"),
        ("preprocess:\n  jobs: 2\n---\nslice:\n  jobs: 2", "several documents"),
        ("\n", "is empty"),
        ("jobs: 2", "jobs is not a command"),
        ("preprocess:\n  jobs:2", "a space after each colon"),
        ("preprocess:\n\tjobs: 2", "line 2.*not tabs"),
        ("preprocess:\n  jobs: 2\n  jobs: 3", "line 3 sets jobs a second time"),
        ("preprocess:\n  jobs: many", "jobs must be a whole number"),
        ("preprocess:\n  jobs: !!python/object/apply:os.getpid []", "jobs must be a whole number"),
        ("preprocess:\n  subject-pattern: [a]", "subject_pattern must be"),
    ],
)
def test_mistakes_are_named(text, message, tmp_path):
    with pytest.raises(UsageError, match=f"c.yaml: .*{message}"):
        options_in(text, tmp_path)
