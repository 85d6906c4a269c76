"""Raw research data to HDF5 shards to PyTorch training batches.

The public interface is the `__all__` of this package and of each `shardmill.kinds.<kind>`.
"""

from typing import TYPE_CHECKING

from shardmill.errors import DataError, DatasetBusyError, ShardmillError, ShardmillWarning, UsageError
from shardmill.lazy import lazy_exports

__version__ = "0.1.0"

if TYPE_CHECKING:
    from shardmill.exporting.writing import export
    from shardmill.kinds.captions.counting import build_vocab
    from shardmill.loading.loader import Loader
    from shardmill.loading.task import StepContext, Task
    from shardmill.pipeline.result import BuildResult
    from shardmill.pipeline.writing import write
    from shardmill.reports.inspection import inspect
    from shardmill.reports.plotting import plot
    from shardmill.splits.making import split
    from shardmill.store.dataset import Dataset, open
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "kinds.captions.counting": ["build_vocab"],
            "exporting.writing": ["export"],
            "loading.loader": ["Loader"],
            "loading.task": ["StepContext", "Task"],
            "pipeline.result": ["BuildResult"],
            "pipeline.writing": ["write"],
            "reports.inspection": ["inspect"],
            "reports.plotting": ["plot"],
            "splits.making": ["split"],
            "store.dataset": ["Dataset", "open"],
        },
    )

__all__ = [
    "BuildResult",
    "DataError",
    "Dataset",
    "DatasetBusyError",
    "Loader",
    "ShardmillError",
    "ShardmillWarning",
    "StepContext",
    "Task",
    "UsageError",
    "build_vocab",
    "export",
    "inspect",
    "open",
    "plot",
    "split",
    "write",
]
