"""The real files against the reference pipeline's and torchvision's values."""

import hashlib
import json

import numpy as np
import pytest
import torch

import shardmill
from images.image_files import built, write_idx
from shardmill.kinds.images import Classification
from shardmill.kinds.images.shifting import flip, pad_and_crop
from shardmill.kinds.images.statistics import histograms, mean_and_std
from support import shared


def golden(name):
    path = shared(f"golden/images/{name}")
    if path.suffix == ".json":
        return json.loads(path.read_text())
    with np.load(path) as arrays:
        return dict(arrays)


def sha256(array):
    return hashlib.sha256(array.tobytes()).hexdigest()


@pytest.fixture(scope="module")
def cifar(tmp_path_factory):
    return built(shared("data/images/cifar-10-batches-py"), tmp_path_factory.mktemp("real") / "cifar")[1]


@pytest.mark.parametrize(
    "source",
    [
        "cifar-10-batches-py",
        "cifar-10-binary.tar.gz",
        "cifar-100-python",
        "cifar-100-binary",
        "mnist",
        "folders_png",
        "folders_jpeg",
    ],
)
def test_each_source_reads_as_in_torchvision(source, tmp_path):
    is_lossy = source == "folders_jpeg"
    _, dataset = built(shared(f"data/images/{source}"), tmp_path / "out", size=64 if is_lossy else None)
    subsets = {key.split(":")[1]: value for key, value in golden("datasets.json").items() if key.startswith(source)}
    assert list(dict.fromkeys(dataset.column("subset"))) == list(subsets)
    for subset, expected in subsets.items():
        part = dataset.select(dataset.column("subset") == subset)
        images, classes = part.column("image"), list(part.fields["label"].classes)
        assert images.dtype == np.uint8 and list(images.shape) == expected["shape"]
        if is_lossy:
            assert np.abs(images.astype(int) - golden("folders_jpeg_64.npz")[subset]).max() <= 2
        else:
            assert sha256(images) == expected["sha256"]
        assert sha256(part.column("label")) == expected["labels_sha256"]
        statistics = mean_and_std(histograms(part))
        np.testing.assert_allclose(statistics, [expected["mean"], expected["std"]], 0, 1e-3 if is_lossy else 1e-9)
        if "files" in expected:
            assert list(part.keys) == [f"{subset}/{file}" for file in expected["files"]]
            assert classes == expected["class_names"]
        else:
            assert len(classes) == expected["classes"]
        if "first_coarse_labels" in expected:
            assert part.column("coarse_label")[:10].tolist() == expected["first_coarse_labels"]


@pytest.mark.parametrize("number", range(3))
def test_split_and_export_equal_the_reference(cifar, number, tmp_path):
    run, arrays = golden("prepare.json")["prepare"][number], golden("prepare.npz")
    shardmill.split(cifar.path, ratios=[run["fraction"], round(1 - run["fraction"], 9)], seed=run["seed"], redraw=True)
    # Deflating is slow, and once shows that it works.
    shardmill.export(cifar.path, tmp_path, jobs=1, compress=number == 0)
    ids = {key: position for position, key in enumerate(cifar.keys)}
    for part in ("train", "valid"):
        assert [ids[key] for key in shardmill.open(cifar.path, part).keys] == arrays[f"run{number}_{part}_ids"].tolist()
    for part in ("train", "valid", "test"):
        assert len(list((tmp_path / part).iterdir())) == run[part]["count"]
        digests = {"x": hashlib.sha256(), "y": hashlib.sha256()}
        for place in range(run[part]["count"]):
            with np.load(tmp_path / part / f"{place}.npz") as file:
                for name in file.files:
                    digests[name].update(file[name])
        batch = next(iter(shardmill.Loader(shardmill.open(cifar.path, part), 1000, task=Classification(one_hot=True))))
        for name, digest in digests.items():
            assert digest.hexdigest() == sha256(batch[name].numpy()) == run[part][f"{name}_sha256"]
    task = Classification(normalize=True)
    shardmill.Loader(shardmill.open(cifar.path, "test"), 8, task=task)
    np.testing.assert_allclose(task.statistics["mean"], run["train_mean"], 0, 1e-9)
    np.testing.assert_allclose(task.statistics["std"], run["train_std"], 0, 1e-9)


def test_splits_of_50000_images_equal_the_reference(tmp_path):
    arrays = golden("split_50000.npz")
    write_idx(tmp_path / "raw", np.zeros((50_000, 1, 1), np.uint8), arrays["labels"].astype(np.uint8))
    write_idx(tmp_path / "raw", np.zeros((9, 1, 1), np.uint8), np.zeros(9, np.uint8), "t10k-{}-idx{}-ubyte")
    built(tmp_path / "raw", tmp_path / "out")
    for run in golden("prepare.json")["split_50000"]:
        ratios = [run["fraction"], round(1 - run["fraction"], 9)]
        shardmill.split(tmp_path / "out", ratios=ratios, seed=run["seed"], redraw=True)
        valid = shardmill.open(tmp_path / "out", "valid")
        ours = {int(key.split("/")[1]) for key in valid.keys}
        theirs = set(np.flatnonzero(np.unpackbits(arrays[f"{run['key']}_is_train"]) == 0).tolist())
        if run["fraction"] == 0.29:
            # The reference truncates 14499.999..., and loses a training image.
            assert ours < theirs and len(ours) == len(theirs) - 1 == 35_500
        else:
            assert ours == theirs
            assert np.bincount(valid.column("label")).tolist() == run["valid_class_counts"]


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_augmentation_equals_torchvision(cifar, mode):
    expected = golden("augment.npz")
    draws = expected["draws"].astype(np.int64)

    def as_drawn(batch):
        batch["x"] = flip(pad_and_crop(batch["x"], draws[:, 1:3], 4, mode, 0), draws[:, 3] == 1)

    task = Classification(mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616)).replace("Crop", as_drawn)
    (batch,) = shardmill.Loader(cifar.select(draws[:, 0]), 8, task=task)
    torch.testing.assert_close(batch["x"], torch.from_numpy(expected[mode]), rtol=0, atol=1e-6)
