"""Three-stream batches from Hugging Face datasets, which is given each clip's rows and ids ready-made."""

import hashlib
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from harness import serve

SLOTS = {"video_feature": 122, "detect_feature": 514, "action_feature": 122}
opened = {}


def store(clips, out):
    """Save the .npz files of `clips` as an Arrow dataset of flat lists, its quickest form, and open it."""
    files = [np.load(path) for path in sorted(Path(clips).iterdir())]
    opened["widths"] = {name: files[0][name].shape[1] for name in SLOTS}
    columns = {}
    for name in files[0]:
        arrays = [file[name].reshape(-1) for file in files]
        offsets = np.cumsum([0, *map(len, arrays)])
        flat = np.concatenate(arrays)
        is_ragged = name in SLOTS
        columns[name] = (
            pa.LargeListArray.from_arrays(offsets, flat)
            if is_ragged
            else pa.FixedSizeListArray.from_arrays(flat, len(arrays[0]))
        )
    datasets.disable_progress_bars()
    datasets.Dataset(pa.table(columns)).save_to_disk(out)
    opened["dataset"] = datasets.load_from_disk(out).with_format("arrow")
    return datasets.__version__


def batch_of(positions):
    table, batch = opened["dataset"][positions], {}
    for name in table.column_names:
        if name in SLOTS:
            width = opened["widths"][name]
            batch[name] = np.zeros((len(positions), SLOTS[name], width), np.float32)
            for padded, cell in zip(batch[name], table[name], strict=True):
                rows = cell.values.to_numpy().reshape(-1, width)
                padded[1 : 1 + len(rows)] = rows
        else:
            batch[name] = table[name].combine_chunks().flatten().to_numpy().reshape(len(positions), -1)
    return batch


def digests(positions):
    return {name: hashlib.sha256(array).hexdigest() for name, array in batch_of(positions).items()}


def clips_a_second(batch_size, passes):
    count, start = len(opened["dataset"]), time.perf_counter()
    for seed in range(passes):
        order = np.random.default_rng(seed).permutation(count).tolist()
        for first in range(0, count, batch_size):
            batch_of(order[first : first + batch_size])
    return passes * count / (time.perf_counter() - start)


if __name__ == "__main__":
    serve(store, digests, clips_a_second)
