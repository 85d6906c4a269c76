"""The CUDA path. These need only torch, numpy, scipy, h5py and pytest; `PYTHONPATH=core` finds shardmill."""

import threading

import pytest
import torch

import shardmill
from loading.numbered import COUNT, Only, assert_right, noise_by_sample, noisy, order
from shardmill import Loader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
WAYS = [{}, {"prefetch": 0}, {"keep_on_device": True}, {"shuffle": "blocks"}]


def keep_busy():
    """Queue some tens of milliseconds of work, so that the host runs ahead of the device."""
    torch.cuda._sleep(50_000_000)


@pytest.mark.parametrize("options", WAYS, ids=str)
@pytest.mark.parametrize("fields", [["key", "label", "image"], ["frames", "wave"]], ids=str)
def test_kept_batches_are_on_the_device_and_right(dataset, fields, options):
    batches = list(Loader(dataset, 16, task=Only(keep=fields), train=True, device="cuda", **options))
    assert sorted(order(batches)) == list(range(COUNT))
    for batch in batches:
        assert all(value.is_cuda for value in batch.values() if torch.is_tensor(value))
        assert_right(batch)


@pytest.mark.parametrize("options", WAYS, ids=str)
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_dropped_batch_is_not_overwritten_while_the_device_still_reads_it(dataset, options, own_stream):
    loader, copies = Loader(dataset, 8, train=True, device="cuda", **options), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for batch in loader:
            keep_busy()
            copies.append({name: value.clone() for name, value in batch.items() if torch.is_tensor(value)})
    torch.cuda.synchronize()
    assert len(copies) == 15
    for batch in copies:
        assert_right(batch)


def test_large_fields_leave_pinned_memory_on_a_side_stream(dataset, monkeypatch):
    moves, to = [], torch.Tensor.to

    def watched(tensor, *given, **named):
        if tensor.is_cpu and tensor.nbytes > 100_000:
            moves.append((tensor.is_pinned(), torch.cuda.current_stream() != torch.cuda.default_stream()))
        return to(tensor, *given, **named)

    monkeypatch.setattr(torch.Tensor, "to", watched)
    list(Loader(dataset, 30, device="cuda"))
    assert set(moves) == {(True, True)}


def test_the_task_runs_on_the_device_with_the_same_draws(dataset):
    batches = list(Loader(dataset, 16, task=noisy(), train=True, device="cuda"))
    assert batches[0]["noise"].is_cuda
    assert noise_by_sample(batches) == noise_by_sample(Loader(dataset, 50, task=noisy(), train=True))


def test_loaders_share_one_copy_on_the_device(dataset):
    opened = shardmill.open(dataset.path)
    before = torch.cuda.memory_allocated()
    first = Loader(opened, 8, device="cuda", keep_on_device=True)
    one_copy = torch.cuda.memory_allocated()
    second = Loader(opened.select(range(5)), 8, device="cuda", keep_on_device=True)
    assert before + COUNT * 12_288 < one_copy == torch.cuda.memory_allocated()
    assert order(second) == order(first)[:5]


def test_break_ends_the_threads(dataset):
    for _ in Loader(dataset, 8, device="cuda"):
        break
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("shardmill")]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_cuda_means_the_callers_current_device(dataset):
    with torch.cuda.device(1):
        batch = next(iter(Loader(dataset, 8, device="cuda")))
    assert batch["frames"].device == torch.device("cuda:1")
    assert_right(batch)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_the_background_never_turns_to_another_device(dataset, monkeypatch):
    devices, set_stream = set(), torch.cuda.set_stream
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: (devices.add(stream.device), set_stream(stream)))
    list(Loader(dataset, 30, device="cuda:1"))
    assert devices == {torch.device("cuda:1")}
