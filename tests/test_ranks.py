"""Two processes on this machine's loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import mechkit
from examples.benchmarks import finding
from examples.benchmarks.stabilising import errors, simulate
from mechkit import ranks
from tests.helpers import transformed

DIES = """
import os, signal
from mechkit import Mechanism, Parameter, hookimpl

class Dies(Mechanism):
    name = "dies"
    parameters = (Parameter("amount", 0, 0.5),)
    calls = 0

    def apply(self, images, params):
        Dies.calls += 1
        if os.environ.get("RANK") == "1" and Dies.calls > 12:
            os.kill(os.getpid(), signal.SIGKILL)
        return images * (1 - params[:, :, None, None])

@hookimpl
def mechkit_mechanisms():
    return [Dies()]
"""


def torchrun(arguments):
    launcher = (
        "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d "
        "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    )
    command = [
        sys.executable,
        *launcher.split(),
        "-m",
        "mechkit",
        *arguments.split(),
        "--device",
        "cpu",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(
        command, capture_output=True, text=True, timeout=200, env=os.environ | loopback
    )


@pytest.fixture(autouse=True)
def _inputs(glyphs):
    images = glyphs[:21]
    np.savez("sources.npz", images=images[:, 0])
    np.savez("targets.npz", images=transformed("rotation", images)[0][:, 0])


@pytest.mark.parametrize(
    "command",
    [
        "estimate sources.npz targets.npz --aligned out",
        "classify targets.npz --references glyphs:train",
    ],
)
def test_two_processes_answer_as_one(cli, command):
    finished = torchrun(f"{command} --model rotation --json --csv out.csv")
    assert finished.returncode == 0, finished.stderr
    shared, alone = (
        map(json.loads, finished.stdout.splitlines()),
        cli.rows(*command.split(), "--model", "rotation"),
    )
    for ours, theirs in zip(shared, alone, strict=True):
        assert ours["params"] == pytest.approx(theirs["params"], abs=0.01)
        assert [v for v in ours.values() if isinstance(v, str)] == [
            v for v in theirs.values() if isinstance(v, str)
        ]
    assert len(Path("out.csv").read_text().splitlines()) == 22


def test_two_processes_write_one_steady_stack():
    frames, truth = simulate(count=5, side=64)
    np.save("stack.npy", frames)
    finished = torchrun("stabilize stack.npy --out out.tif --to first --json")
    assert finished.returncode == 0, finished.stderr
    found = [json.loads(line)["matrix"] for line in finished.stdout.splitlines()]
    assert errors(found, truth, 64).max() < 0.2
    assert len(mechkit.open_images("out.tif")) == 5


def test_two_processes_find_the_copies_of_all_scenes(cli):
    np.save("diode.npy", finding.symbol("diode"))
    np.save("scenes.npy", [finding.drawing(n, 2, (150, 200), ["diode"])[0] for n in range(2)])
    command = "find diode.npy scenes.npy --range scale=0.8:1.4"
    finished = torchrun(f"{command} --json --overlay found")
    assert finished.returncode == 0, finished.stderr
    shared, alone = (
        [(row["scene"], row["status"], round(row["x"])) for row in rows]
        for rows in (map(json.loads, finished.stdout.splitlines()), cli.rows(*command.split()))
    )
    assert shared == alone
    assert len({scene for scene, *_ in shared}) == len(list(Path("found").iterdir())) == 2


def test_two_processes_train_one_model_on_more_data():
    finished = torchrun("train rotation --steps 5 --setting batch=16 --out shared --json")
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout)["evaluations"][0]["errors"][0]["median"] < 0.1
    alone = mechkit.train("rotation", steps=5, settings={"batch": 16}, device="cpu").model
    assert (
        not mechkit.load_model("shared", "cpu")
        .network.encoder[1]
        .weight.allclose(alone.network.encoder[1].weight, atol=1e-3)
    )


@pytest.mark.parametrize(
    "command", ["train dies --out", "estimate sources.npz targets.npz --model pixels:dies --csv"]
)
def test_a_killed_rank_leaves_the_earlier_output_whole(command):
    Path("dies.py").write_text(DIES)
    Path("output").write_text("earlier")
    finished = torchrun(f"--plugin dies.py {command} output")
    assert finished.returncode != 0
    assert "SIGKILL" in finished.stderr
    assert Path("output").read_text() == "earlier"


@pytest.mark.parametrize(
    ("gpus", "has_nccl", "backend"),
    [(2, True, "cpu:gloo,cuda:nccl"), (1, True, "gloo"), (2, False, "gloo")],
)
def test_nccl_is_used_only_where_it_can_work(monkeypatch, gpus, has_nccl, backend):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert ranks._backend() == backend
