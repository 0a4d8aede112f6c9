"""Pretrained vision backbones as embeddings, through `transformers`."""

import inspect
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from mechkit import Embedding, MechkitError, hookimpl, mixed_precision, resize
from mechkit.extend import EmbeddingSource, chunk_size

_SIDE = 112
_CHUNK = 16
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


def open_backbone(name: str, device: torch.device) -> Embedding:
    """Only safetensors weights are read, and no code from the model's repository is run."""
    try:
        import transformers
    except ImportError:
        raise MechkitError(
            f"The embedding {name!r} needs transformers: pip install 'mechkit-vision[pretrained]'"
        ) from None
    try:
        network = transformers.AutoModel.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
        )
    except (OSError, ValueError, KeyError, ImportError) as error:
        raise MechkitError(
            f"Cannot load the embedding {name!r}: {str(error).partition(chr(10))[0]} Give the hub "
            "name or the folder of a vision model with safetensors weights."
        ) from None
    network = getattr(network, "vision_model", network).to(device).eval()
    accepted = inspect.signature(network.forward).parameters
    if "pixel_values" not in accepted:
        raise MechkitError(f"{name!r} takes no images. Give a vision model as the embedding.")
    # The image processors themselves would need torchvision.
    has_settings = not Path(name).is_dir() or Path(name, "preprocessor_config.json").exists()
    read = transformers.ImageProcessingMixin.get_image_processor_dict
    settings = _IMAGENET | (read(name)[0] if has_settings else {})
    mean, spread = (torch.tensor(settings[key], device=device).view(-1, 1, 1) for key in _IMAGENET)
    options = {key: True for key in ["interpolate_pos_encoding"] if key in accepted}

    def embed_chunk(images: Tensor) -> Tensor:
        with mixed_precision(device):
            output = network(
                pixel_values=(resize(images, (_SIDE, _SIDE)) - mean) / spread, **options
            )
        states = output.last_hidden_state.float()
        # A convolutional network gives a map, and a transformer a row of tokens.
        return functional.normalize(states.mean((2, 3)) if states.ndim == 4 else states[:, 0])

    @torch.no_grad()
    def embed(images: Tensor) -> Tensor:
        return torch.cat(list(map(embed_chunk, images.split(chunk_size(_CHUNK, 1, images.device)))))

    return embed


@hookimpl
def mechkit_embeddings() -> list[EmbeddingSource]:
    return [EmbeddingSource("transformers", open_backbone, takes_any=True)]
