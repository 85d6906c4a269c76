"""OpenCV's side of the microscopy benchmark, on one thread and into an array that it is given."""

import hashlib

import cv2
import numpy as np

from harness import serve, timed

cv2.setNumThreads(1)


def dilate(path, window):
    """Return frames a second, and a digest of the maxima of the windows that fit."""
    frames, kernel = np.load(path), np.ones((window, window), np.uint8)
    out = frames.copy()

    def dilate_all():
        for frame, dilated in zip(frames, out, strict=True):
            cv2.dilate(frame, kernel, dst=dilated, anchor=(0, 0))

    seconds = timed(dilate_all)
    maxima = out[:, : out.shape[1] - window + 1, : out.shape[2] - window + 1]
    return len(frames) / seconds, hashlib.sha256(maxima.tobytes()).hexdigest()


serve(dilate)
