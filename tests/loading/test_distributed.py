"""Real torch.distributed processes, over gloo on loopback: three ranks, then two."""

import json
import os
import subprocess
import sys
from pathlib import Path

from loading.numbered import COUNT, noise_by_sample, noisy
from shardmill import Loader


def test_real_ranks_share_an_epoch_and_resume_on_fewer(dataset, tmp_path):
    script = Path(__file__).with_name("rank.py")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen([sys.executable, script, dataset.path, tmp_path, str(rank)], env=environment)
        for rank in range(3)
    ]
    try:
        assert [process.wait(240) for process in processes] == [0, 0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    found = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]

    def together(name):
        return [item for rank in found for item in rank.get(name, [])]

    for name in ("epoch", "made early", "budget", "evaluation", "next"):
        assert sorted(together(name)) == list(range(COUNT)), name
    assert [len(rank["evaluation"]) for rank in found] == [42, 42, 36]
    assert found[0]["state"] == found[1]["state"] == found[2]["state"]
    # 78 samples are left, which fill three steps of two ranks without repeats.
    unbroken = noise_by_sample(Loader(dataset, 64, task=noisy(), train=True))
    assert sorted(together("before") + together("after")) == sorted(map(list, unbroken.items()))
