"""Stereo pictures of toy cars, and the two changes that only their 3-D shapes can show."""

from mechkit import DataSource, ImageSet, Transformation, hookimpl, unknown_name
from mechkit_plugins.cars.scenes import Cars, Lighting, Viewpoint


def _open(split: str) -> ImageSet:
    if split not in ("", "train", "test"):
        raise unknown_name("split of cars", split, ("train", "test"))
    return Cars(split or "train")


@hookimpl
def mechkit_data_sources() -> list[DataSource]:
    return [DataSource("cars", _open)]


@hookimpl
def mechkit_mechanisms() -> list[Transformation]:
    return [Viewpoint(), Lighting()]
