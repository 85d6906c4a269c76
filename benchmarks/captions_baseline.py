"""The baseline: a plain torch Dataset that loads a video's files for each sample. It uses nothing of shardmill."""

import json
import math

import h5py
import numpy as np
import torch
from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer

TEXT_SLOTS = 22
_SENTENCES, _WORDS = PunktSentenceTokenizer(), NLTKWordTokenizer()


def nltk_tokens(sentence):
    return [token for piece in _SENTENCES.tokenize(sentence.lower()) for token in _WORDS.tokenize(piece)]


def stream(ids, marks, kind, rows, length, words):
    """Return the ids, mask, types and features of one stream."""
    tokens = [marks[0], *[marks[1]] * len(rows), "[SEP]"]
    tokens += ["[PAD]"] * (length - len(tokens)) + words
    features = np.zeros((length + TEXT_SLOTS, rows.shape[1]), np.float32)
    features[1 : 1 + len(rows)] = rows
    return (
        np.array([ids.get(token, ids["[UNK]"]) for token in tokens]),
        np.array([token != "[PAD]" for token in tokens], np.float32),
        np.array([kind] * length + [1] * TEXT_SLOTS),
        features,
    )


def row_range(timestamp, row_seconds, count):
    last = min(math.ceil(timestamp[1] / row_seconds), count - 1)
    return min(math.floor(timestamp[0] / row_seconds), last - 1), last


class Captions(torch.utils.data.Dataset):
    """Samples are clips or, if `recurrent`, videos, whose files are then loaded once for all their clips."""

    def __init__(self, annotations, vocabulary, *, most_clips, recurrent):
        self.videos, self.ids = json.loads(annotations.read_text()), json.loads(vocabulary.read_text())
        self.recurrent = recurrent
        clips = {name: range(min(most_clips, len(video["sentences"]))) for name, video in self.videos.items()}
        single = [(name, [number]) for name, numbers in clips.items() for number in numbers]
        self.samples = list(clips.items()) if recurrent else single

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, position):
        name, numbers = self.samples[position]
        loaded = self.load(name)
        return [self.clip(name, number, loaded) for number in numbers]

    def main_stream(self, name, number, rows, length):
        words = ["[BOS]", *nltk_tokens(self.videos[name]["sentences"][number])[: TEXT_SLOTS - 2], "[EOS]"]
        words += ["[PAD]"] * (TEXT_SLOTS - len(words))
        ids, mask, types, features = stream(self.ids, ("[CLS]", "[VID]"), 0, rows, length, words)
        labels = np.full(len(ids), -1)
        labels[length:-1] = np.where(mask[length + 1 :], ids[length + 1 :], -1)
        names = ("input_ids", "input_mask", "token_type_ids", "video_feature", "input_labels")
        return dict(zip(names, (ids, mask, types, features, labels), strict=True)), words

    def collate(self, samples):
        if not self.recurrent:
            return torch.utils.data.default_collate([clips[0] for clips in samples])
        filler = {**samples[0][0], "input_labels": np.full_like(samples[0][0]["input_labels"], -1)}
        return [
            torch.utils.data.default_collate([clips[step] if step < len(clips) else filler for clips in samples])
            for step in range(max(map(len, samples)))
        ]


class Joint(Captions):
    def __init__(self, annotations, vocabulary, folder, durations, **options):
        super().__init__(annotations, vocabulary, **options)
        self.folder, self.row_seconds = folder, {}
        for line in durations.read_text().split():
            key, seconds, frames = line.split(",")
            self.row_seconds[key] = float(seconds) * math.ceil(int(frames) / float(seconds) * 0.5) / int(frames)

    def load(self, name):
        return np.load(self.folder / f"{name}_resnet.npy"), np.load(self.folder / f"{name}_bn.npy")

    def rows(self, name, number, count):
        first, last = row_range(self.videos[name]["timestamps"][number], self.row_seconds[name], count)
        return np.linspace(first, last, min(98, last - first + 1)).astype(int), last - first >= 98

    def clip(self, name, number, loaded):
        rows, _ = self.rows(name, number, len(loaded[0]))
        return self.main_stream(name, number, np.hstack([features[rows] for features in loaded]), 100)[0]


class ThreeStream(Joint):
    def __init__(self, *arguments, verbs, **options):
        super().__init__(*arguments, **options)
        self.verbs = json.loads(verbs.read_text())

    def load(self, name):
        with np.load(self.folder / f"{name}.npz") as detections:
            return (*super().load(name), detections["x"], detections["scores"])

    def clip(self, name, number, loaded):
        appearance, motion, regions, scores = loaded
        rows, is_thinned = self.rows(name, number, len(appearance))
        clip, words = self.main_stream(name, number, appearance[rows], 100)
        streams = {"action": (("[CLS_ACT]", "[ACT]"), 3, motion[rows], 100)}
        if is_thinned and rows[-1] >= len(regions):
            timestamp = self.videos[name]["timestamps"][number]
            rows = np.linspace(*row_range(timestamp, self.row_seconds[name], len(regions)), 98).astype(int)
        rows = rows[rows < len(regions)]
        streams["detect"] = (("[CLS_DET]", "[DET]"), 2, regions[rows, :5].reshape(-1, regions.shape[2]), 492)
        for prefix, described in streams.items():
            names = [f"{prefix}_{part}" for part in ("ids", "mask", "token_type_ids", "feature")]
            clip.update(zip(names, stream(self.ids, *described, words), strict=True))
        clip["detect_cates"], clip["action_cates"] = np.full(514, -1), np.zeros(50, np.float32)
        clip["detect_cates"][1 : 1 + 5 * len(rows)] = scores[rows, :5].reshape(-1)
        clip["action_cates"][self.verbs[name][number]] = 1
        return clip


class Coot(Captions):
    """The mode vidclip. As in coot-videotext, the file is opened for each sample."""

    def __init__(self, annotations, vocabulary, path, **options):
        super().__init__(annotations, vocabulary, **options)
        self.path = path
        with h5py.File(path) as file:
            counts = file["clip_num"][:]
            self.places = dict(zip(file["key"].asstr()[:], enumerate(counts.cumsum() - counts), strict=True))

    def load(self, name):
        row, first_clip = self.places[name]
        with h5py.File(self.path) as file:
            return file["vid_emb"][row], file["clip_emb"][first_clip : first_clip + len(self.videos[name]["sentences"])]

    def clip(self, name, number, loaded):
        return self.main_stream(name, number, np.concatenate([loaded[0], loaded[1][number]])[None], 3)[0]
