"""Small pictures that a page can hold within itself."""

import base64
import io

from torch import Tensor

from mechkit.data.writing import to_pillow
from mechkit.imaging import reduced


def data_url(image: Tensor, side: int) -> str:
    file = io.BytesIO()
    to_pillow(reduced(image[None], side)[0]).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
