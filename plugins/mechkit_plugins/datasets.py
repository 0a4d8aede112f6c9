"""Public data sets: read from the folder in `MECHKIT_DATA`, or downloaded into a cache."""

import functools
import gzip
import os
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from mechkit import (
    ArrayImages,
    DataSource,
    ImageSet,
    MechkitError,
    hookimpl,
    read_npz,
    unknown_name,
)

_RETRIES = 2


def _cause(error: Exception) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code} {response.reason}"
    return "wrong checksum" if type(error) is ValueError else type(error).__name__


@attrs.frozen
class Remote:
    """The files of one data set: where they are published, and their MD5 sums."""

    folder: str
    mirrors: Sequence[str]
    checksums: dict[str, str]

    def local(self, name: str) -> Path | None:
        """The user's own copy, or one from a system package such as Debian's."""
        roots = [os.environ.get("MECHKIT_DATA"), "/usr/share/datasets"]
        paths = (Path(root, self.folder, name) for root in roots if root)
        return next((path for path in paths if path.is_file()), None)

    def fetch(self, name: str) -> Path:
        if path := self.local(name):
            return path
        import pooch  # slow to import

        cache = Path(os.environ.get("MECHKIT_CACHE") or pooch.os_cache("mechkit"), self.folder)
        if not (cache / name).exists():
            print(f"Downloading {name} into {cache}", file=sys.stderr)
        pooch.get_logger().setLevel("WARNING")
        download = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=2**16)
        checksums, causes = {name: f"md5:{self.checksums[name]}"}, []
        for mirror in self.mirrors:
            store = pooch.create(cache, mirror, registry=checksums, retry_if_failed=_RETRIES)
            try:
                return Path(store.fetch(name, downloader=download))
            except (OSError, ValueError) as error:
                causes.append(f"{mirror}{name}: {_cause(error)}")
        raise MechkitError(
            f"The data set {self.folder!r} is not on this machine, and the download failed "
            f"({'; '.join(causes)}). Put {name} in DIR/{self.folder}/ and set MECHKIT_DATA=DIR."
        )


MNIST = Remote(
    "mnist",
    (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    ),
    {
        "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
    },
)
FASHION_MNIST = Remote(
    "fashion-mnist",
    (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ),
    {
        "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
    },
)
EMNIST = Remote(
    "emnist",
    ("https://biometrics.nist.gov/cs_links/EMNIST/",),
    {"gzip.zip": "58c8d27c78d21e728a6bc7b3cc06412e"},
)
CIFAR10 = Remote(
    "cifar10",
    ("https://www.cs.toronto.edu/~kriz/",),
    {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
)


def _idx(compressed: bytes) -> NDArray[Any]:
    content = gzip.decompress(compressed)
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, "uint8", offset=4 + shape.nbytes).reshape(shape)


def _read_mnist(remote: Remote, split: str, name: str) -> ImageSet:
    prefix = "t10k" if split == "test" else "train"
    images, labels = (
        _idx(remote.fetch(f"{prefix}-{part}-ubyte.gz").read_bytes())
        for part in ("images-idx3", "labels-idx1")
    )
    return ArrayImages(images, labels, name)


def _read_emnist(remote: Remote, split: str, name: str) -> ImageSet:
    """Letters, labelled 1 to 26 whatever their case."""
    by_class = split == "byclass"
    if path := remote.local("byclass_test_letters.npz" if by_class else f"letters_{split}.npz"):
        return read_npz(path, name)
    stem = "byclass-test" if by_class else f"letters-{split}"
    with zipfile.ZipFile(remote.fetch("gzip.zip")) as archive:
        images, labels = (
            _idx(archive.read(f"gzip/emnist-{stem}-{part}-ubyte.gz"))
            for part in ("images-idx3", "labels-idx1")
        )
    if by_class:  # ten digits, then the capitals, then the small letters
        images, labels = images[labels >= 10], (labels[labels >= 10] - 10) % 26 + 1
    return ArrayImages(images.transpose(0, 2, 1), labels, name)  # NIST stores them transposed


def _read_cifar10(remote: Remote, split: str, name: str) -> ImageSet:
    if path := remote.local(f"{split}.npz"):
        return read_npz(path, name)
    wanted = "test_batch" if split == "test" else "data_batch"
    with tarfile.open(remote.fetch("cifar-10-binary.tar.gz")) as archive:
        batches = {
            member.name: file.read()
            for member in archive
            if wanted in member.name and (file := archive.extractfile(member))
        }
    content = b"".join(batches[member] for member in sorted(batches))
    records = np.frombuffer(content, "uint8").reshape(-1, 1 + 3 * 32 * 32)
    return ArrayImages(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0], name)


def _open(
    remote: Remote,
    read: Callable[[Remote, str, str], ImageSet],
    splits: Collection[str],
    split: str,
) -> ImageSet:
    if split not in splits:
        raise unknown_name("split", split, splits, f"Write it as in `{remote.folder}:test`.")
    try:
        return read(remote, split, f"{remote.folder}:{split}")
    except MechkitError:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        zlib.error,
        zipfile.BadZipFile,
        tarfile.TarError,
    ) as error:
        raise MechkitError(
            f"The local files of {remote.folder!r} are damaged ({error}). Replace them, or "
            "remove them so that they are downloaded."
        ) from None


@hookimpl
def mechkit_data_sources() -> list[DataSource]:
    return [
        DataSource(remote.folder, functools.partial(_open, remote, read, ("train", "test", *more)))
        for remote, read, more in (
            (MNIST, _read_mnist, ()),
            (FASHION_MNIST, _read_mnist, ()),
            (EMNIST, _read_emnist, ("byclass",)),
            (CIFAR10, _read_cifar10, ()),
        )
    ]
