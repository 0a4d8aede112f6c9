"""How `find` and `stabilize` grow with ten times the input."""

import resource

import numpy as np
import tifffile

import mechkit
from examples.benchmarks.finding import drawing, symbol
from examples.benchmarks.stabilising import simulate, timed


def row(name, seconds):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts kilobytes
    return [name, *(f"{s:.1f}" for s in seconds), f"{seconds[1] / seconds[0]:.1f}", f"{peak:.2f}"]


def measure(folder):
    model, (page, _) = mechkit.load_model(), drawing(0, 20, (800, 800))
    mechkit.find(symbol("motor"), page[:200, :200], model)  # plugins load once
    scenes = page, np.tile(page, (2, 5))
    finding = row(
        "find, 0.64 and 6.4 MP", [timed(mechkit.find, symbol("motor"), s, model)[1] for s in scenes]
    )
    seconds = []
    for count in (40, 400):
        tifffile.imwrite(folder / "long.tif", simulate(count=count, side=128, step=0.5)[0])
        seconds.append(timed(mechkit.stabilize, folder / "long.tif", folder / "out.tif", model)[1])
    return [finding, row("stabilize, 40 and 400 frames", seconds)]


def run(store):
    header = ["Job", "CPU seconds", "For ten times", "Ratio", "Peak so far (GB)"]
    store.table("scaling", header, store.result("scaling", lambda: measure(store.folder)))
