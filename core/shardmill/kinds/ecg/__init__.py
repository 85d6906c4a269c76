"""ECG: WFDB records to windows and RR sequences, for QRS and atrial fibrillation (AF) detection."""

from typing import TYPE_CHECKING

from shardmill.lazy import lazy_exports

if TYPE_CHECKING:
    from shardmill.kinds.ecg.records import preprocess
    from shardmill.kinds.ecg.rr import slice_rr
    from shardmill.kinds.ecg.stitching import stitch
    from shardmill.kinds.ecg.tasks import AfDetection, QrsDetection, RrClassification
    from shardmill.kinds.ecg.windows import slice_windows
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "records": ["preprocess"],
            "rr": ["slice_rr"],
            "stitching": ["stitch"],
            "tasks": ["AfDetection", "QrsDetection", "RrClassification"],
            "windows": ["slice_windows"],
        },
    )

__all__ = ["AfDetection", "QrsDetection", "RrClassification", "preprocess", "slice_rr", "slice_windows", "stitch"]
