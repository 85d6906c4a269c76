"""`Classification`, against the recipe written out for one image at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from images.image_files import built, write_cifar, write_idx, write_tree
from shardmill import DataError, Loader, UsageError
from shardmill.kinds.images import Classification
from shardmill.kinds.images.shifting import flip, pad_and_crop
from shardmill.kinds.images.steps import Normalize, Scale


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    write_cifar(folder / "raw", count=50)
    return built(folder / "raw", folder / "out")[1]


def whole(dataset, task, size=1000, **options):
    """Return one epoch's `x`, in dataset order."""
    batches = list(Loader(dataset, size, task=task, **options))
    x, index = (torch.cat([batch[name] for batch in batches]) for name in ("x", "index"))
    assert sorted(index.tolist()) == list(range(len(dataset)))
    return x[index.argsort()].numpy()


def padded(image, pad, mode, fill=0):
    return np.pad(image, [(0, 0), (pad, pad), (pad, pad)], mode, **({"constant_values": fill} if fill else {}))


@given(
    shape=st.tuples(st.integers(1, 4), st.sampled_from([1, 3]), st.integers(2, 9), st.sampled_from([2, 3, 8, 9, 16])),
    pad=st.integers(1, 11),
    way=st.sampled_from([("constant", 0), ("constant", 117), ("reflect", 0)]),
    dtype=st.sampled_from([np.uint8, np.float32]),
    seed=st.integers(0, 99),
)
def test_crop_and_flip_of_a_batch_equal_those_of_each_image(shape, pad, way, dtype, seed):
    count, _, height, width = shape
    pad = min(pad, height - 1, width - 1) if way[0] == "reflect" else pad
    random = np.random.default_rng(seed)
    images = random.integers(0, 256, shape).astype(dtype)
    offsets, flipped = random.integers(0, 2 * pad + 1, (count, 2)), random.random(count) < 0.5
    results = flip(pad_and_crop(torch.tensor(images), offsets, pad, *way), flipped).numpy()
    for image, (top, left), is_flipped, result in zip(images, offsets, flipped, results, strict=True):
        cut = padded(image, pad, *way)[:, top : top + height, left : left + width]
        assert np.array_equal(result, cut[..., ::-1] if is_flipped else cut)


def test_training_draws_every_offset_and_pads_before_normalising(dataset):
    x = whole(dataset, Classification(pad=1, flip=0.25, mean=0.5, std=0.25), train=True)
    drawn = []
    for image, result in zip(dataset.column("image"), x, strict=True):
        source = (padded(image, 1, "constant") / 255 - 0.5) / 0.25
        crops = np.lib.stride_tricks.sliding_window_view(source, image.shape)[0]
        errors = np.abs(np.stack([crops, crops[..., ::-1]]) - result).max(axis=(3, 4, 5))
        assert errors.min() < 1e-6
        drawn.append(np.unravel_index(errors.argmin(), errors.shape))
    assert len({draw[1:] for draw in drawn}) == 9 and 0.17 < np.mean([draw[0] for draw in drawn]) < 0.33


def test_draws_follow_seed_and_key_but_not_batch_size_or_selection(dataset):
    task = Classification(pad=4, flip=0.5)
    x = whole(dataset, task, train=True)
    assert np.array_equal(x, whole(dataset, task, 7, train=True))
    assert np.array_equal(x[[250, 3]], whole(dataset.select([250, 3]), task, train=True))
    assert not np.array_equal(x, whole(dataset, task, train=True, seed=1))


def test_outside_training_every_byte_is_only_divided_by_255(dataset):
    images = dataset.column("image")
    assert len(np.unique(images)) == 256
    assert np.array_equal(whole(dataset, Classification(pad=4, flip=1)), (images / 255).astype(np.float32))


def test_statistics_are_those_of_train_and_can_be_given_back(dataset):
    task, test = Classification(normalize=True), shardmill.open(dataset.path, "test")
    x = whole(test, task)
    train = dataset.column("image")[:250] / 255
    mean, std = train.mean(axis=(0, 2, 3), keepdims=True), train.std(axis=(0, 2, 3), keepdims=True)
    np.testing.assert_allclose([task.statistics["mean"], task.statistics["std"]], [mean.ravel(), std.ravel()], 1e-9)
    np.testing.assert_allclose(x, (test.column("image") / 255 - mean) / std, 0, 1e-6)
    assert np.array_equal(x, whole(test, Classification(statistics=task.statistics)))
    as_arrays = {name: np.array(values) for name, values in task.statistics.items()}
    assert np.array_equal(x, whole(test, Classification(statistics=as_arrays)))
    with pytest.raises(shardmill.UsageError, match="statistics must be a dict"):
        Classification(statistics=(mean, std))
    np.testing.assert_allclose(x, whole(test, task.replace("Normalize", Scale(), Normalize())), 0, 1e-6)


def test_a_channel_that_never_varies_comes_out_as_zero(tmp_path):
    write_idx(tmp_path / "raw", np.full((2, 3, 3), 77, np.uint8), np.zeros(2, np.uint8))
    assert np.abs(whole(built(tmp_path / "raw", tmp_path / "out")[1], Classification(normalize=True))).max() < 1e-6


def test_labels_layout_and_kept_fields(dataset):
    two = dataset.select([1, 2])
    (plain,) = Loader(two, 2, task=Classification(flip=1), augment=True)
    task = Classification(flip=1, one_hot=True, channels_last=True, keep=["image"])
    (other,) = Loader(two, 2, task=task, augment=True)
    assert plain["y"].dtype == torch.int64 and plain["y"].tolist() == [7, 4]
    assert other["y"].dtype == torch.float32 and torch.equal(other["y"], torch.eye(10)[[7, 4]])
    assert other["x"].is_contiguous(memory_format=torch.channels_last) and torch.equal(other["x"], plain["x"])
    assert np.array_equal(other["image"], two.column("image"))


def test_images_without_labels_give_x_alone(tmp_path):
    raw = write_tree(tmp_path / "raw", ["train/cat/1.png", "train/dog/1.png", "test/1.png"])
    _, mixed = built(raw, tmp_path / "out")
    (batch,) = Loader(shardmill.open(mixed.path, "test"), 2, task=Classification(one_hot=True))
    assert batch.keys() == {"x", "index", "is_repeat"}
    with pytest.raises(DataError, match="1 image none"):
        Loader(mixed, 2, task=Classification())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mean": 0.5}, "both mean and std"),
        ({"mean": (0.5, 0.5), "std": 1}, "one for each channel"),
        ({"mean": 0.5, "std": 0}, "std"),
        ({"mean": (125.3, 123.0, 113.9), "std": (63.0, 62.1, 66.7)}, "divide them by 255"),
        ({"pad": 32, "pad_mode": "reflect"}, "below the images' side of 32"),
        ({"flip": 50}, "flip"),
    ],
)
def test_bad_arguments_are_named(dataset, options, cause):
    with pytest.raises(UsageError, match=cause):
        Loader(dataset, 2, task=Classification(**options))
