"""A kind for tests of the engine: each text file holds numbers, and each number is a sample of 1 kB."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from shardmill import DataError
from shardmill.inputs.folders import files_under, source_paths
from shardmill.pipeline.building import build, split_options
from shardmill.pipeline.job import Job, Note, Skip, Source
from shardmill.pipeline.slicing import Slicer, slice_dataset
from shardmill.settings import Settings, option


@dataclass(frozen=True, kw_only=True)
class ToySettings(Settings):
    scale: int = option(1, "")


def write_sources(folder, numbers):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        (folder / f"s{number:04}").write_text(f"{number:4}")
    return folder


def read(settings, source):
    for row, word in enumerate(Path(source.files[0]).read_text().split()):
        if word == "short":
            yield Skip(source.key, "too short")
        elif word == "bad":
            raise DataError(f"{source.files[0]}: is bad.")
        else:
            yield Note("numbers read")
            yield {"key": f"{source.key}/{row}", "x": np.full(125, int(word) * settings.scale)}


def preprocess(source, out, version=1, **options):
    settings, build_options = split_options(ToySettings, {"jobs": 1, "shard_size": 20_000, **options})

    def make_job():
        (path,) = source_paths(source)
        return Job(
            command="preprocess toy",
            kind="toy",
            version=version,
            inputs=[path],
            settings=settings,
            sources=[Source(name, (file,)) for name, file in files_under(path)],
            read=partial(read, settings),
            estimate=lambda source, size: 250 * size,
        )

    return build(make_job, out, build_options)


def halves(sample):
    return [{"x": sample["x"][:60]}, {"x": sample["x"][60:120]}]


def cut(dataset, out, **options):
    settings, build_options = split_options(ToySettings, {"jobs": 1, "shard_size": 20_000, **options})
    slicer = Slicer(command="slice toy", version=1, settings=settings, cut=halves)
    return slice_dataset(lambda parent: slicer, dataset, out, build_options)
