"""torch_ecg's side of the ECG benchmark. Its start-up and its listing of the records are not timed."""

from copy import deepcopy
from pathlib import Path

from torch.utils.data import DataLoader
from torch_ecg.augmenters import AugmenterManager, LabelSmooth, RandomFlip, RandomRenormalize
from torch_ecg.databases.datasets.cpsc2021 import CPSC2021Dataset, CPSC2021TrainCfg

from harness import serve, timed


def open_dataset(folder):
    config = deepcopy(CPSC2021TrainCfg)
    config.db_dir = Path(folder)
    config.stretch_compress = 5
    # Above verbose=2, the reader would ask PhysioNet for its list of databases.
    return CPSC2021Dataset(config, task="main", training=True, lazy=True, verbose=0)


def preprocess(folder):
    dataset = open_dataset(folder)
    return len(dataset.reader.all_records) / timed(dataset._preprocess_data, force_recompute=True)


def filtered(folder, record, start, stop):
    return open_dataset(folder).load_preprocessed_data(record)[:, start:stop].tolist()


def cut(folder):
    dataset = open_dataset(folder)
    dataset._clear_cached_segments()
    seconds = timed(dataset._slice_data)
    return sum(map(len, dataset.all_segments.values())) / seconds


def load(folder):
    dataset = open_dataset(folder)
    augment = AugmenterManager(
        RandomFlip(per_channel=False, prob=0.2),
        RandomRenormalize(per_channel=True, prob=1.0),
        LabelSmooth(smoothing=0.1, prob=1.0),
    )

    def epoch():
        # On one core, worker processes only add to the cost.
        for signal, label, weight in DataLoader(dataset, 64, shuffle=True, num_workers=0):
            signal, label = augment(signal.float(), label.float())
            assert signal.shape[1:] == (2, 6000) and label.shape == weight.shape

    return len(dataset) / timed(epoch)


serve(preprocess, filtered, cut, load)
