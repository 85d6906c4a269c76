"""The peers' side of the speech benchmark. Their start-up is not timed, and their settings are Kaldi's, as ours are."""

import random
import shutil
import warnings
from functools import cache, partial
from pathlib import Path

import kaldi_native_fbank as knf
import numpy as np
import soundfile
import torch
from lhotse import CutSet, Fbank, FbankConfig, LilcomChunkyWriter, NumpyFilesWriter, Recording, RecordingSet
from lhotse.dataset import UnsupervisedDataset
from torch.nn.functional import conv1d, pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from harness import serve, timed

RATE_HZ = 16000
WRITERS = {"numpy": NumpyFilesWriter, "lilcom": LilcomChunkyWriter}
SPAN = 7

warnings.filterwarnings("ignore", ".*snip_edges")
torch.set_num_threads(1)
torch.set_grad_enabled(False)


def audio_files(folder):
    return sorted(Path(folder).rglob("*.flac"))


def decode(path):
    return soundfile.read(path, dtype="float32")[0]


@cache
def lhotse_extractor(snip_edges):
    return Fbank(FbankConfig(snip_edges=snip_edges, high_freq=0))


def lhotse_fbank(samples):
    return lhotse_extractor(True).extract(samples, RATE_HZ)


def native_fbank(samples):
    options = knf.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80
    online = knf.OnlineFbank(options)
    # It takes a list faster than an array.
    online.accept_waveform(RATE_HZ, samples.tolist())
    online.input_finished()
    return np.array([online.get_frame(frame) for frame in range(online.num_frames_ready)])


EXTRACTORS = {"lhotse": lhotse_fbank, "kaldi-native-fbank": native_fbank}


def fbank(folder, extractor):
    signals = [decode(path) for path in audio_files(folder)]
    return timed(lambda: sum(len(EXTRACTORS[extractor](samples)) for samples in signals))


def fbank_of(path, extractor):
    return EXTRACTORS[extractor](decode(path)).tolist()


def with_deltas_and_cmvn(mels):
    levels = [torch.from_numpy(mels).T[None]]
    kernel = (torch.arange(-2.0, 3.0) / 10).repeat(mels.shape[1], 1, 1)
    for _ in range(2):
        levels.append(conv1d(pad(levels[-1], (2, 2), "replicate"), kernel, groups=len(kernel)))
    features = torch.cat(levels, 1)[0]
    return ((features - features.mean(1, keepdim=True)) / (features.std(1, keepdim=True) + 1e-10)).T


class FinalFbank(Fbank):
    """lhotse has no deltas of its own."""

    def extract(self, samples, sampling_rate):
        return with_deltas_and_cmvn(super().extract(samples, sampling_rate)).contiguous().numpy()


def store(folder, out, writer, final):
    shutil.rmtree(out, ignore_errors=True)
    Path(out).mkdir()
    # lhotse stores only features whose edges are not snipped.
    extractor = FinalFbank(lhotse_extractor(False).config) if final else lhotse_extractor(False)

    def run():
        recordings = RecordingSet.from_recordings(map(Recording.from_file, audio_files(folder)))
        cuts = CutSet.from_manifests(recordings).compute_and_store_features(
            extractor, f"{out}/features", storage_type=WRITERS[writer], progress_bar=False
        )
        cuts.to_file(f"{out}/cuts.jsonl")

    return timed(run)


def stored_features(out):
    return next(iter(CutSet.from_file(f"{out}/cuts.jsonl"))).load_features().tolist()


def read_stored(out, batches):
    """Padded features alone: no masks, no second copy, no position encoding."""
    cuts = list(CutSet.from_file(f"{out}/cuts.jsonl"))
    sampler = [CutSet.from_cuts(cuts[place] for place in batch) for batch in batches]
    loader = DataLoader(UnsupervisedDataset(), sampler=sampler, batch_size=None)
    return timed(lambda: sum(len(batch["features"]) for batch in loader))


@cache
def position_table():
    angles = torch.arange(4000.0)[:, None] / 10000 ** (torch.arange(0, 768, 2) / 768)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


def masked_utterance(path, extractor):
    label = with_deltas_and_cmvn(EXTRACTORS[extractor](decode(path))).contiguous()
    x, label_mask, (frames, columns) = label.clone(), torch.zeros(label.shape, dtype=torch.bool), label.shape
    chosen, sources = (
        (torch.randperm(frames - SPAN)[: round(frames * 0.15 / SPAN), None] + torch.arange(SPAN)).flatten()
        for _ in range(2)
    )
    label_mask[chosen], dice = True, random.random()
    if dice < 0.9:
        x[chosen] = 0 if dice < 0.8 else label[sources]
    width = random.randint(0, columns // 5)
    first = random.randrange(columns - width)
    x[:, first : first + width], label_mask[:, first : first + width] = 0, True
    return {"x": x, "label": label, "label_mask": label_mask, "attention_mask": torch.ones(frames)}


class OnTheFly:
    def __init__(self, folder, extractor):
        self._files, self._read = audio_files(folder), partial(masked_utterance, extractor=extractor)

    def __getitem__(self, place):
        return self._read(self._files[place])


def collate(samples):
    """Unlike the reference pipeline, share one position table, as we do."""
    batch = {name: pad_sequence([sample[name] for sample in samples], batch_first=True) for name in samples[0]}
    return {**batch, "position_encoding": position_table()[: batch["x"].shape[1]].expand(len(samples), -1, -1)}


def extract_on_the_fly(folder, batches, extractor):
    # On one core, worker processes only add to the cost.
    loader = DataLoader(OnTheFly(folder, extractor), batch_sampler=batches, collate_fn=collate)
    return timed(lambda: sum(len(batch["x"]) for batch in loader))


def label_of(path, extractor):
    return collate([masked_utterance(path, extractor)])["label"][0].tolist()


serve(fbank, fbank_of, store, stored_features, read_stored, extract_on_the_fly, label_of)
