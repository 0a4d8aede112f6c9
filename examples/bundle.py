"""Rebuild the models that ship with mechkit: `python -m examples.bundle`.

A stopped run goes on from `results/bundle`. Delete that folder to start again.
"""

import safetensors.torch

from examples.store import EMBEDDING_ALONE, Store
from mechkit.alignment import identifier
from mechkit.learning.model import BUNDLED

SHIFT, TURN = 0.3 * 28, (-180, 180)
WIDE = {"angle": TURN, "scale": (0.4, 2.5), "dx": (-SHIFT, SHIFT), "dy": (-SHIFT, SHIFT)}
PLANAR = {
    "angle": TURN,
    "scale": (1 / 4, 4),
    **dict.fromkeys(("dx", "dy"), (-5 * 28, 5 * 28)),
    "shear": (-3, 3),
    "aspect": (1 / 10, 10),
    **dict.fromkeys(("tilt_x", "tilt_y"), (-0.06, 0.06)),
}
NARROWER = {"rotation": ("rotation", {}), "affine": ("affine", {}), "wide": ("affine", WIDE)}
LONG = {"feature_steps": 14000, "appearance_steps": 2000, "search_rounds": 650, "prior": 0.0}
BRIEF = EMBEDDING_ALONE | {"steps": 1400}

if __name__ == "__main__":
    store = Store("results/bundle")
    planar = store.model("planar", "affine+shear+perspective", ranges=PLANAR, settings=LONG)
    long = planar.network
    # The others have their own embeddings, and share what took longest to learn.
    for name, (mechanism, ranges) in NARROWER.items():
        model = store.model(name, mechanism, ranges=ranges, settings=BRIEF)
        for part in ("local", "appearance", "poses"):
            setattr(model.network, part, getattr(long, part))
        model.save(BUNDLED / f"{name}.safetensors")
    # Over the ranges of `planar`, most small figures leave the frame, so it takes that of `wide`.
    long.encoder, long.calibration = model.network.encoder, model.network.calibration
    planar.save(BUNDLED / "planar.safetensors")
    identifier.BUNDLED.write_bytes(safetensors.torch.save(long.poses.state_dict()))
