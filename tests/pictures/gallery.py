"""Draw the pictures of the docs from made-up data: `make pictures`."""

import sys
import tempfile
from pathlib import Path

from PIL import Image

import shardmill
from pictures.generated import make_all

MIXING = {"patch": 64, "flip_rotate": True, "alpha_ranges": [(0.3, 0.7)] * 2}
AUGMENTING = {"pad": 4, "flip": 0.5, "normalize": True}
GALLERY = {
    "ecg-batch": ("windows", {"task": "AfDetection", "batch_size": 2, "seed": 114}),
    "ecg-overview": ("windows", {}),
    "arrays-overview": ("trials", {}),
    "speech-batch": ("utterances", {"task": "MaskedReconstruction", "batch_size": 2}),
    "images-batch": ("shapes", {"task": "Classification", "task_parameters": AUGMENTING, "batch_size": 8}),
    "microscopy-batch": ("frames", {"task": "Splitting", "task_parameters": MIXING, "batch_size": 2, "seed": 1}),
    "captions-batch": ("clips", {"task": "Captioning", "batch_size": 1}),
}


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        made = {
            name: path.rename(path.with_name(f"synthetic-{name}")) for name, path in make_all(Path(scratch)).items()
        }
        for name, (dataset, options) in GALLERY.items():
            with Image.open(shardmill.plot(made[dataset], out=Path(scratch, "full.png"), **options)) as picture:
                # A palette makes the file a third of the size.
                small = picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
            small.save(folder / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
