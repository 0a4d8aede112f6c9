"""Pairs solved, and pairs a CPU-second on one thread, for mechkit and its peers."""

import contextlib
import time

import cv2
import numpy as np
import torch

import mechkit
from examples.benchmarks import pairs
from examples.benchmarks.recognition import rivals
from examples.store import arrays

COUNT = 1000
PEER_COUNTS = {"kornia ImageRegistrator": 40}  # it takes seconds a pair


def test_pairs():
    rng = np.random.default_rng(0)
    digits = pairs.warped_pairs(arrays("mnist:test", COUNT)[0], pairs.AFFINE, rng)
    crops = pairs.crop_pairs(COUNT, pairs.AFFINE, rng)
    return {
        "Digits": digits,
        "Digits, noisy": pairs.noisy(digits, 0.1, rng),
        "Crops": crops,
        "Crops, noisy": pairs.noisy(crops, 0.03, rng),
        "Crops, both noisy": pairs.noisy(crops, 0.03, rng, both=True),
    }


@contextlib.contextmanager
def one_thread():
    before = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    yield
    torch.set_num_threads(before[0])
    cv2.setNumThreads(before[1])


def ours(model):
    """The whole public call, with its trust scores."""

    def solve(sources, targets):
        results = mechkit.estimate(sources, targets, model, device="cpu")
        return [np.eye(3) if result.matrix is None else result.matrix for result in results]

    return solve


def timed(solve, test, count=COUNT):
    test = pairs.PairSet(*(column[:count] for column in test))
    solve(test.sources[:2], test.targets[:2])
    start = time.process_time()
    found = np.stack(solve(test.sources, test.targets))
    return 100 * float(pairs.solved(found, test).mean()), len(found) / (time.process_time() - start)


def compare():
    from examples.benchmarks.peers import PEERS

    names = "mechkit", "mechkit, untrained", "mechkit, pixels"
    solvers = dict(zip(names, map(ours, rivals(mechkit.load_model("affine", "cpu"))), strict=True))
    solvers |= {
        name: lambda *images, peer=peer: list(map(peer, *images)) for name, peer in PEERS.items()
    }
    tests = test_pairs()
    return list(tests), {
        name: [timed(solve, test, PEER_COUNTS.get(name, COUNT)) for test in tests.values()]
        for name, solve in solvers.items()
    }


def wide():
    from examples.benchmarks.peers import sift

    tests = [
        pairs.crop_pairs(COUNT, ranges, np.random.default_rng(1))
        for ranges in (pairs.AFFINE, pairs.WIDE)
    ]
    solvers = {
        "mechkit, `wide`": ours("wide"),
        "SIFT + RANSAC": lambda *images: list(map(sift, *images)),
    }
    found = {name: [timed(solve, test) for test in tests] for name, solve in solvers.items()}
    return ["Crops, default ranges", "Crops, wide ranges"], found


def run(store):
    for name, measure in (("estimation", compare), ("wide", wide)):
        with one_thread():
            header, found = store.result(name, measure)
        rows = [[tool, *(f"{a:.1f} ({b:,.0f})" for a, b in cells)] for tool, cells in found.items()]
        store.table(name, ["", *header], rows)
