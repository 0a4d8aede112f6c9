"""Images with masks of the user's."""

import functools

from torch import Tensor

from mechkit.data.picture import Picture
from mechkit.data.sets import ImageSet, PictureSet
from mechkit.errors import MechkitError, UnreadableImageError


class MaskedImages(PictureSet):
    """Only what is white in `masks` stays valid. There is one mask for all, or one for each."""

    def __init__(self, images: ImageSet, masks: ImageSet) -> None:
        super().__init__()
        if len(masks) not in (1, len(images)):
            raise MechkitError(
                f"{masks.name} holds {len(masks)} masks for {len(images)} images. Give one mask, "
                "or one for each."
            )
        self._images, self._masks = images, masks
        self.name, self.names, self.labels = images.name, images.names, images.labels
        self.files = [*images.files, *masks.files]
        self.reads_ahead = images.reads_ahead and (len(masks) == 1 or masks.reads_ahead)
        self._valid = functools.lru_cache(maxsize=1)(self._read_mask)
        # Where every row would fail for the same reason, that is one mistake.
        if len(images) == 1:
            self.picture(0)
        elif len(masks) == 1:
            self._valid(0)

    def _read_mask(self, index: int) -> Tensor:
        tones = self._masks.read(index).amax(0, keepdim=True)
        valid = tones > tones.max() / 2  # so 0 and 1 do as well as 0 and 255
        if not valid.any():
            raise UnreadableImageError(
                f"The mask {self._masks.names[index]} is all black. Make white what is to be "
                "compared."
            )
        return valid

    def picture(self, index: int) -> Picture:
        picture, own = self._images.picture(index), index % len(self._masks)
        valid = self._valid(own)
        if valid.shape[1:] != picture.shape:
            raise UnreadableImageError(
                f"The mask {self._masks.names[own]} is {valid.shape[2]}x{valid.shape[1]} px, but "
                f"{self.names[index]} is {picture.shape[1]}x{picture.shape[0]}. Give it that size."
            )
        return picture.masked(valid)
