"""Rebuild the models that ship with mechkit: `python -m examples.bundle`."""

import mechkit
from mechkit.learning.model import BUNDLED

SHIFT = 0.3 * 28
WIDE = {"angle": (-180, 180), "scale": (0.4, 2.5), "dx": (-SHIFT, SHIFT), "dy": (-SHIFT, SHIFT)}
MODELS = {"rotation": ("rotation", {}), "affine": ("affine", {}), "wide": ("affine", WIDE)}

if __name__ == "__main__":
    for name, (mechanism, ranges) in MODELS.items():
        run = mechkit.train(
            mechanism, ranges=ranges, out=BUNDLED / f"{name}.safetensors", progress=True
        )
        print(f"{name}: {run.seconds:.0f} s")
