"""Wall time by the command line and by Python, and peak memory, on small and large jobs."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import skimage.data
from PIL import Image

import mechkit
from examples.benchmarks import finding, pairs, stabilising
from examples.benchmarks.estimation import one_thread
from examples.store import EMBEDDING_ALONE, arrays

SWIRL = Path(__file__).parents[1] / "swirl" / "mechkit_swirl.py"


def write_inputs(folder):
    digits, _ = arrays("mnist:test")
    test = pairs.warped_pairs(digits, pairs.AFFINE, np.random.default_rng(0))
    rotated = pairs.warped_pairs(digits, pairs.ROTATION, np.random.default_rng(0)).targets
    for name, images in (
        ("sources", test.sources),
        ("targets", test.targets),
        ("rotated", rotated),
    ):
        for count in (1, 10_000, 100_000):
            np.savez(
                folder / f"{name}{count}.npz",
                images=np.resize(np.uint8(255 * images), (count, 28, 28)),
            )
    for megapixels, size in ((1, (1200, 800)), (24, (6000, 4000))):
        photograph = Image.fromarray(skimage.data.coffee()).resize(size, Image.Resampling.BICUBIC)
        photograph.save(folder / f"a{megapixels}.jpg")
        photograph.rotate(33, Image.Resampling.BILINEAR).save(folder / f"b{megapixels}.jpg")
    Image.fromarray(skimage.data.chelsea()).resize((1200, 800)).save(folder / "other.jpg")
    for number in range(20):
        (folder / "many").mkdir(exist_ok=True)
        with Image.open(folder / "a1.jpg") as photograph:
            photograph.rotate(17 * number, Image.Resampling.BILINEAR).save(
                folder / f"many/{number}.jpg"
            )
    np.save(folder / "motor.npy", finding.symbol("motor"))
    np.save(folder / "drawing.npy", finding.drawing(7, 20, (800, 800))[0])
    np.save(folder / "stack.npy", stabilising.simulate(count=40, side=256)[0])


def jobs():
    """For each row: the command, its positional arguments and its options."""

    def classify(count, per_class=200, model="rotation"):
        return (
            "classify",
            [f"rotated{count}.npz"],
            {"references": "mnist:train", "per_class": per_class, "model": model},
        )

    def estimate(count, model="affine"):
        return "estimate", [f"sources{count}.npz", f"targets{count}.npz"], {"model": model}

    return {
        "`estimate`, 1 digit pair": estimate(1),
        "`estimate`, 10,000 digit pairs": estimate(10_000),
        "`estimate`, 10,000 digit pairs, swirl": estimate(10_000, "swirl.safetensors"),
        "`estimate`, one 1-megapixel pair": ("estimate", ["a1.jpg", "b1.jpg"], {}),
        "`estimate`, that source and 20 targets": ("estimate", ["a1.jpg", "many"], {}),
        "`estimate`, one unrelated pair": ("estimate", ["a1.jpg", "other.jpg"], {}),
        "`estimate`, one 24-megapixel pair": ("estimate", ["a24.jpg", "b24.jpg"], {}),
        "`classify`, 1 digit, 2,000 references": classify(1),
        "`classify`, 10,000 digits, 10 references": classify(10_000, 1),
        "`classify`, 10,000 digits, 2,000 references": classify(10_000),
        "`classify`, 100,000 digits, 2,000 references": classify(100_000),
        "`classify`, 10,000 digits, 60,000 references": classify(10_000, 7000),
        "`classify`, 10,000 digits, 2,000 references, swirl": classify(
            10_000, model="swirl.safetensors"
        ),
        "`index`, 2,000 digits": ("index", ["mnist:train"], {"out": "digits.index"}),
        "`find`, one symbol on 800 px": ("find", ["motor.npy", "drawing.npy"], {}),
        "`stabilize`, 40 frames of 256 px": ("stabilize", ["stack.npy"], {"out": "steady.tif"}),
    }


def command_line(*arguments):
    """Seconds, and the peak resident memory in megabytes."""
    # A child's peak starts from its parent's, so a small process stands in between.
    probe = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    peak = subprocess.check_output(
        [sys.executable, "-c", probe, sys.executable, "-m", "mechkit", *arguments]
    )
    return f"{time.perf_counter() - start:.2f}", f"{int(peak) / 1024:.0f}"


def in_python(call, *arguments, **options):
    start = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - start


def measure(command, arguments, options, plugin):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    seconds, peak = command_line(*plugin, command, *arguments, *flags, "--json")
    without_bfloat16 = mock.patch("torch.cpu.get_capabilities", dict)
    is_long = float(seconds) > 10
    times = []
    for setting in [
        contextlib.nullcontext(),
        *(() if is_long else (one_thread(), without_bfloat16)),
    ]:
        with setting:
            times.append(f"{in_python(getattr(mechkit, command), *arguments, **options):.2f}")
    return [seconds, *times, *[""] * (3 - len(times)), peak]


def against_the_paper(paper):
    """Images a second with 2,000 references. Training does not change a network's speed."""

    def rate(model, few, many):
        queries = np.load("rotated10000.npz")["images"]
        short, long = (
            in_python(mechkit.classify, queries[:n], "mnist:train", model) for n in (few, many)
        )
        return (many - few) / (long - short)

    ours, theirs = rate("rotation", 1000, 10_000), rate(paper, 2, 62)
    return [f"{ours:,.0f}", f"{theirs:.1f}", f"{ours / theirs:,.0f}"]


def run(store):
    plugin = []
    if not any("swirl" in p.provides.get("mechanism", ()) for p in mechkit.plugins()):
        mechkit.register(SWIRL)
        plugin = ["--plugin", str(SWIRL)]
    if "MECHKIT_DATA" in os.environ:
        os.environ["MECHKIT_DATA"] = str(Path(os.environ["MECHKIT_DATA"]).resolve())
    swirl, paper = (
        store.model("swirl", "swirl", settings=EMBEDDING_ALONE),
        store.model("cnn-pair", "rotation", "bernoulli", learner="cnn-pair", steps=5),
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_inputs(Path(folder))
        swirl.save("swirl.safetensors")
        rows = []
        for command in ("--help", "train rotation --data noise"):
            seconds, peak = store.result(
                f"speed {command}", lambda c=command: command_line(*c.split())
            )
            rows.append([f"`{command}`", seconds, "", "", "", peak])
        rows += [
            [name, *store.result(f"speed {name}", lambda job=job: measure(*job, plugin))]
            for name, job in jobs().items()
        ]
        header = ["Command line", "Python", "One thread", "No bfloat16", "Peak memory (MB)"]
        store.table("speed", ["Job, in seconds", *header], rows)
        row = store.result("speed against the paper", lambda: against_the_paper(paper))
        store.table("images a second", ["mechkit", "The paper's pipeline", "Ratio"], [row])
