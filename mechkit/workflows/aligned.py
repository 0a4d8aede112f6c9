"""The folder that `--aligned` fills."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import tifffile
from PIL import Image

from mechkit.data.files import explained
from mechkit.data.picture import Picture
from mechkit.data.sets import ImageSet
from mechkit.data.writing import fits_png, write_picture
from mechkit.errors import MechkitError, UnreadableImageError
from mechkit.ranks import ranks
from mechkit.runtime import PathLike

_MARK = "mechkit estimate --aligned"


def is_result(folder: PathLike, file: Path) -> bool:
    """Whether an earlier run wrote this file into this folder. Each result carries a mark."""
    if file.suffix not in (".png", ".tif") or file.parent.resolve() != Path(folder).resolve():
        return False
    with contextlib.suppress(UnreadableImageError), explained(str(file)):
        if file.suffix == ".tif":
            with tifffile.TiffFile(file) as tiff:
                return tiff.pages.first.software == _MARK
        with Image.open(file, formats=["PNG"]) as image:
            return image.info.get("Software") == _MARK
    return False


class AlignedFolder:
    """A file for each target, named after it: a PNG where that holds it, and else a TIFF."""

    def __init__(self, folder: PathLike, targets: ImageSet, inputs: Sequence[Path]) -> None:
        self._folder, self._stems = Path(folder), stems_of(targets.names)
        # An input that is a link counts both where it is and where it leads.
        homes = {place.parent.resolve() for file in inputs for place in (file, file.resolve())}
        self._holds_inputs = self._folder.resolve() in homes
        self.paths = [self._planned(targets, index) for index in range(len(targets))]
        """Each result's file, as far as its suffix is known before the work."""
        for path in self.paths if self._holds_inputs else ():
            if path.exists():
                raise MechkitError(
                    f"Writing {path} would overwrite an input, or a file beside one. Give "
                    "--aligned a folder of its own."
                )
        ranks().wait()  # or a slow rank would find the results of a quick one

    def _names(self, index: int) -> tuple[Path, Path]:
        stem = self._stems[index]
        return self._folder / f"{stem}.png", self._folder / f"{stem}.tif"

    def _planned(self, targets: ImageSet, index: int) -> Path:
        png, tiff = self._names(index)
        if self._holds_inputs and (png.exists() or tiff.exists()):
            with contextlib.suppress(UnreadableImageError):
                return png if fits_png(targets.picture(index)) else tiff
        return tiff if tiff.exists() else png

    def write(self, index: int, picture: Picture | None) -> None:
        """Save a target's result, if it has one, and remove what an earlier run left for it."""
        png, tiff = self._names(index)
        path = None if picture is None else png if fits_png(picture) else tiff
        if picture and path:
            write_picture(picture, path, _MARK)
        for other in () if self._holds_inputs else (png, tiff):
            if other != path and other.exists() and is_result(self._folder, other):
                other.unlink()


def stems_of(names: Sequence[str]) -> list[str]:
    """`stack.tif#3` gives `stack-3`. All are numbered if two would clash."""
    plain = (re.sub(r"(\.\w+)?#(\d+)$", r"-\2.", Path(name).name) for name in names)
    stems = [re.sub("[#:]", "-", re.sub(r"(?<=.)\.[^.]*$", "", name)) for name in plain]
    uses = Counter(stem.casefold() for stem in stems)
    if max(uses.values(), default=1) > 1:
        return [f"{index}-{stem}" for index, stem in enumerate(stems)]
    return stems
