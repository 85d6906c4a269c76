"""`preprocess arrays`: a sample for each file, or for each row."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardmill.errors import DataError, some
from shardmill.inputs.folders import files_under, source_paths
from shardmill.kinds.arrays.files import SUFFIXES, opened_arrays, row_blocks, whole_fields
from shardmill.kinds.arrays.settings import ArraySettings
from shardmill.kinds.arrays.table import GROUP_COLUMNS, WHOLE_FILE, Labels, read_labels
from shardmill.pipeline.building import build, split_options
from shardmill.pipeline.job import Item, Job, Note, Skip, Source
from shardmill.pipeline.result import BuildResult
from shardmill.settings import PathLike, Progress
from shardmill.store.fields import FieldHint
from shardmill.store.rows import Block

_VERSION = 1


def preprocess(
    sources: PathLike | Sequence[PathLike], out: PathLike, *, progress: Progress | None = None, **options: Any
) -> BuildResult:
    """Store .npy, .npz, .mat and HDF5 files, or folders of them. `options` are the flags of `preprocess arrays`."""
    settings, build_options = split_options(ArraySettings, options)

    def make_job() -> Job:
        paths = source_paths(sources)
        files = sorted(
            (key, file)
            for path in paths
            for key, file in files_under(path)
            if key.lower().endswith(SUFFIXES) or not path.is_dir()
        )
        if not files:
            raise DataError(f"{some(paths)}: holds no {', '.join(SUFFIXES)} file. Check the path.")
        labels = read_labels(settings.table, [key for key, _ in files], settings) if settings.table else Labels()
        group = next((name for name in GROUP_COLUMNS if name in labels.columns), None)
        return Job(
            command="preprocess arrays",
            kind="arrays",
            version=_VERSION,
            inputs=paths,
            settings=settings,
            sources=[Source(key, (file,), labels.by_file.get(key, {})) for key, file in files],
            read=partial(read_file, settings, labels.columns),
            identity=labels.columns,
            fields={name: FieldHint(classes=names) for name, names in labels.classes.items()},
            roles={"group": group} if group else {},
            warnings=labels.warnings,
        )

    return build(make_job, out, build_options, progress)


def read_file(settings: ArraySettings, columns: Sequence[str], source: Source) -> Iterator[Item]:
    (path,) = source.files

    def table_row(row: str, key: str) -> Sequence[Any]:
        values: Sequence[Any] | None = source.data.get(row) or source.data.get(WHOLE_FILE)
        if values is None and columns:
            raise DataError(f"{path}: {settings.table} has no row for {key}. Add one.")
        return values or ()

    def joined(fields: dict[str, Any], labels: dict[str, Any]) -> dict[str, Any]:
        for name in sorted(fields.keys() & labels.keys()):
            raise DataError(f"{path}: {name!r} is also a column of {settings.table}. Rename that, or use --fields.")
        return {**fields, **labels}

    with opened_arrays(path, settings) as arrays:
        if not settings.rows:
            labels = dict(zip(columns, table_row(WHOLE_FILE, source.key), strict=True))
            yield {"key": source.key, **joined(whole_fields(path, arrays), labels)}
            return
        count = 0
        for rows, fields in row_blocks(path, arrays):
            keys = [f"{source.key}/{row}" for row in rows]
            by_column = zip(*map(table_row, map(str, rows), keys), strict=True) if columns else ()
            labels = {
                name: values if isinstance(values[0], str) else np.array(values)
                for name, values in zip(columns, by_column, strict=True)
            }
            yield Block({"key": keys, **joined(fields, labels)})
            count = rows.stop
    if not count:
        yield Skip(source.key, "has no rows")
    yield Note("rows of the table beyond the end of their file", sum(int(row) >= count for row in source.data if row))
