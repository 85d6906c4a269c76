"""Writing small image sets in each layout."""

import io
import pickle
import tarfile

import numpy as np
from PIL import Image

import shardmill
from shardmill.kinds.images import preprocess

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def built(source, out, **options):
    """Return the result of a build, and the dataset."""
    return preprocess(source, out, **{"jobs": 1, **options}), shardmill.open(out)


def write_batch(path, images, labels, protocol=4, **changes):
    batch = {"data": images.reshape(len(images), -1), "labels": list(map(int, labels)), **changes}
    path.write_bytes(pickle.dumps(batch, protocol))


def write_cifar(folder, *, count=4, numbers=(1, 2, 3, 4, 5), binary=False):
    """Write CIFAR-10 with `count` images a file; return all images and labels, in the order of their ids."""
    folder.mkdir(parents=True)
    files = [*(f"data_batch_{number}" for number in numbers), "test_batch"]
    images = noise(len(files), count, 3, 32, 32)
    labels = np.arange(len(files) * count).reshape(-1, count) * 7 % 10
    for name, own, own_labels in zip(files, images, labels, strict=True):
        if binary:
            np.column_stack([own_labels, own.reshape(count, -1)]).astype(np.uint8).tofile(folder / f"{name}.bin")
        else:
            write_batch(folder / name, own, own_labels)
    if binary:
        (folder / "batches.meta.txt").write_text("\n".join(NAMES) + "\n\n")
    else:
        (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": NAMES}))
    return images.reshape(-1, 3, 32, 32), labels.ravel()


def write_archive(path, folder):
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for file in sorted(folder.iterdir(), reverse=True):
            archive.add(file, f"{folder.name}/{file.name}")
    return path


def idx_bytes(values):
    code = {"uint8": 0x08, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D}[values.dtype.name]
    sizes = np.array(values.shape, ">u4").tobytes()
    return bytes([0, 0, code, values.ndim]) + sizes + values.astype(values.dtype.newbyteorder(">")).tobytes()


def write_idx(folder, images, labels, name="train-{}-idx{}-ubyte", encode=bytes):
    folder.mkdir(exist_ok=True)
    paths = folder / name.format("images", 3), folder / name.format("labels", 1)
    for path, values in zip(paths, (images, labels), strict=True):
        path.write_bytes(encode(idx_bytes(values)))
    return paths


def encoded(image, format="PNG", **options):
    content = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(content, format, **options)
    return content.getvalue()


def write_tree(root, files):
    """Write path -> bytes. Given only paths, write a different 6 x 4 PNG to each."""
    if not isinstance(files, dict):
        files = {name: encoded(noise(4, 6, 3, seed=seed)) for seed, name in enumerate(files)}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root
