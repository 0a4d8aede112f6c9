"""What the benchmarks and the reproductions share: a folder of results that outlives a run."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import mechkit
from mechkit_plugins.classifier import UprightClassifier, train_classifier

# For jobs on 28 px images, in which the matcher's other networks play no part.
EMBEDDING_ALONE = {"feature_steps": 1, "appearance_steps": 1, "search_rounds": 1}


class Store:
    """Whatever is already in the folder is reused, so a stopped run goes on where it was."""

    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)

    def result(self, name, compute):
        """A JSON value."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            print(f"Measuring {name}", file=sys.stderr, flush=True)
            partial = path.with_suffix(".partial")
            partial.write_text(json.dumps(compute()))
            partial.replace(path)
        return json.loads(path.read_text())

    def model(self, name, mechanism, data="noise", **options):
        path = self.folder / f"{name}.safetensors"
        if not path.exists():
            print(f"Training {name}", file=sys.stderr, flush=True)
            resume = any(self.folder.glob(f"{path.name}.*.checkpoint"))
            with path.with_suffix(".loss").open("a", buffering=1) as log:
                run = mechkit.train(
                    mechanism,
                    data,
                    out=path,
                    resume=resume,
                    progress=True,
                    on_step=lambda stage, step, loss: print(
                        stage.name, step, float(loss), file=log
                    ),
                    **options,
                )
            self.result(f"{name}-seconds", lambda: run.seconds)
        return mechkit.load_model(path)

    def losses(self, name, stage):
        rows = map(str.split, (self.folder / f"{name}.loss").read_text().splitlines())
        return np.array(
            list({step: float(loss) for own, step, loss in rows if own == stage}.values())
        )

    def classifier(self):
        """Trained on the first 50,000 upright MNIST digits; the last 10,000 are for tuning."""
        path = self.folder / "classifier.weights"
        if not path.exists():
            digits = mechkit.open_images("mnist:train").select(range(50_000))
            weights = train_classifier(digits, progress=True).state_dict()
            save_file({name: tensor.contiguous() for name, tensor in weights.items()}, path)
        classifier = UprightClassifier()
        classifier.load_state_dict(load_file(path))
        return classifier.eval().requires_grad_(False)

    def table(self, name, header, rows):
        """Print a Markdown table, and keep it."""
        lines = [header, ["---"] * len(header), *rows]
        text = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
        (self.folder / f"{name}.md").write_text(text, encoding="utf-8")
        print(f"\n{name}\n\n{text}", flush=True)

    def figure(self, name, figure):
        figure.savefig(self.folder / f"{name}.png", dpi=90)


def arrays(name, count=None):
    """A data set's images (N, H, W[, C]) in [0, 1] and its labels; with `count`, evenly thinned."""
    images = mechkit.open_images(name)
    images = images.thinned(count) if count else images
    stacked = images.stack(images.read(0).shape[-1]).permute(0, 2, 3, 1).squeeze(3)
    return np.ascontiguousarray(stacked.numpy()), np.array(images.labels)


def accuracy(results, labels):
    return 100 * float(
        np.mean([r.label == label for r, label in zip(results, labels, strict=True)])
    )


def accuracy_alone(classifier, images, labels):
    logits = torch.cat([classifier(part[:, None]) for part in torch.as_tensor(images).split(500)])
    return 100 * float(np.mean(logits.argmax(1).numpy() == labels.astype(int)))


def with_interval(percent, count):
    """A percentage with its 95% Wilson interval."""
    share, z = percent / 100, 1.96
    centre = (share + z**2 / (2 * count)) / (1 + z**2 / count)
    half = z * (share * (1 - share) / count + z**2 / (4 * count**2)) ** 0.5 / (1 + z**2 / count)
    return f"{percent:.1f} ({100 * (centre - half):.1f} to {100 * (centre + half):.1f})"
