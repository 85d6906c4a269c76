"""Channel splitting as it is usually written: a torch Dataset over frames in memory, one patch a call."""

import numpy as np
import torch
from torch.utils.data import Dataset


class PlainSplitting(Dataset):
    """Frames of (N, C, H, W) with shift tiling, a step of one patch, and the mean as input.

    Clipping, statistics and the list of empty windows are ready before the first patch, and are not timed.
    """

    def __init__(
        self,
        frames,
        patch,
        *,
        random_crop=True,
        flip_rotate=False,
        uncorrelated=False,
        alpha_ranges=None,
        empty_channel=None,
        empty_prob=0,
        empty_corners=None,
    ):
        self.frames, self.patch = frames, patch
        self.random_crop, self.flip_rotate, self.uncorrelated = random_crop, flip_rotate, uncorrelated
        self.alpha_ranges = None if alpha_ranges is None else np.transpose(alpha_ranges)
        self.empty_channel, self.empty_prob, self.empty_corners = empty_channel, empty_prob, empty_corners
        _, self.channels, self.height, self.width = frames.shape
        self.rows, self.columns = -(-self.height // patch), -(-self.width // patch)
        planes = [frames[:, channel] for channel in range(self.channels)]
        means = np.array([plane.mean(dtype=np.float64) for plane in planes])
        stds = np.array([plane.std(dtype=np.float64) for plane in planes])
        self.input_mean, self.input_std = float(means.mean()), float(np.sqrt((stds**2).mean() + means.var()))
        self.target_mean, self.target_std = (values.astype(np.float32)[:, None, None] for values in (means, stds))
        self.equal_weights = np.full(self.channels, 1 / self.channels, np.float32)
        self.random = np.random.default_rng(0)

    def __len__(self):
        return len(self.frames) * self.rows * self.columns

    def corner(self, number):
        frame, cell = divmod(number, self.rows * self.columns)
        last_y, last_x = self.height - self.patch, self.width - self.patch
        if self.random_crop:
            return frame, self.random.integers(last_y + 1), self.random.integers(last_x + 1)
        row, column = divmod(cell, self.columns)
        return frame, min(row * self.patch, last_y), min(column * self.patch, last_x)

    def cut(self, channels, frame, y, x):
        return self.frames[frame, channels, y : y + self.patch, x : x + self.patch]

    def __getitem__(self, number):
        patches = self.cut(slice(None), *self.corner(number)).astype(np.float32)
        if self.uncorrelated and self.random.random() < 0.5:
            for channel in range(1, self.channels):
                patches[channel] = self.cut(channel, *self.corner(self.random.integers(len(self))))
        if self.empty_prob and self.random.random() < self.empty_prob:
            corner = self.empty_corners[self.random.integers(len(self.empty_corners))]
            patches[self.empty_channel] = self.cut(self.empty_channel, *corner)
        if self.flip_rotate:
            is_mirrored, turns = divmod(self.random.integers(8), 4)
            patches = np.ascontiguousarray(np.rot90(patches[..., ::-1] if is_mirrored else patches, turns, (1, 2)))
        weights = self.equal_weights
        if self.alpha_ranges is not None:
            weights = self.random.uniform(*self.alpha_ranges).astype(np.float32)
        mixed = (weights[:, None, None] * patches).sum(axis=0, keepdims=True)
        return {
            "input": torch.from_numpy((mixed - self.input_mean) / self.input_std),
            "target": torch.from_numpy((patches - self.target_mean) / self.target_std),
        }
