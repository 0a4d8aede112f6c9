"""A stand-in for a GPU: it computes on the CPU, but keeps CUDA's rules about where tensors live.

It finds tensors on the wrong device, waits for the host, and inputs that CUDA's kernels refuse. It
says nothing of speed or precision.
"""

import contextlib
import math

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

GPU = torch.device("cuda", 0)
WAITING = {
    *("item", "tolist", "cpu", "numpy", "nonzero", "unique", "bincount", "equal", "allclose"),
    *("__bool__", "__float__", "__int__", "__index__", "masked_select"),
    *("linalg_inv", "linalg_solve", "linalg_eigh", "linalg_svd", "linalg_cholesky"),
}
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "einsum", "linear", "conv2d"}
RANDOM = {"dropout", "dropout2d", "rand", "randn", "randint", "rand_like", "randn_like", "randperm"}
SHARED_MEMORY = 48 * 1024


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def names_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._device = GPU if names_gpu(device) else torch.device("cpu")

    @property
    def device(self):
        return self._device


def check_kernel(name, kwargs, tensors):
    """What CUDA's kernels refuse, though the CPU's accept it."""
    first = tensors[0]
    if name == "interpolate" and kwargs.get("antialias"):
        assert first.numel(), "An empty batch reaches the antialiasing kernel."
        assert first.is_floating_point(), "Only floats are antialiased."
        old = np.array(first.shape[2:])
        scales = old / kwargs["size"] if kwargs["size"] else 1 / np.full(2, kwargs["scale_factor"])
        support = 2 if kwargs["mode"] == "bicubic" else 1
        tall, wide = (1 + 2 * math.ceil(support * max(1, scale)) for scale in scales)
        assert (33 * tall + 32 * wide) * first.itemsize <= SHARED_MEMORY, "Too much shared memory."
    elif name in PRODUCTS:
        assert first.is_floating_point() or first.is_complex(), f"{name} needs floats."
    elif name.startswith("fft_") and not name.endswith(("shift", "freq")):
        assert first.numel(), "cuFFT takes no empty batch."
    elif name == "grid_sample" and kwargs["align_corners"]:
        is_cudnn = (kwargs["mode"], kwargs["padding_mode"]) == ("bilinear", "zeros")
        assert not is_cudnn or len(first) < 2**16, "cuDNN samples at most 65,535 images."


@contextlib.contextmanager
def drawing_from(generator):
    """A GPU has a default generator of its own, which seeding the CPU's does not touch."""
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())


class StandIn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []
        """The calls at which a real GPU would have made the host wait."""
        self.default_generator = Generator("cuda")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        was_there = any(map(on_gpu, tensors))
        if name == "__get__" and was_there:
            answers = {"device": GPU, "is_cpu": False, "is_cuda": True}
            if func.__self__.__name__ in answers:
                return answers[func.__self__.__name__]
        if name in ("device", "_parse_to", "__set__", "_has_compatible_shallow_copy_type"):
            return func(*args, **kwargs)

        is_there = self._destination(name, leaves, tensors, kwargs)
        self._check(name, args, kwargs, tensors, is_there)
        args, kwargs = tree_map(lambda leaf: "cpu" if names_gpu(leaf) else leaf, (args, kwargs))
        if was_there:
            check_kernel(name, kwargs, tensors)
        draws = is_there and name in RANDOM and not kwargs.get("generator")
        with drawing_from(self.default_generator) if draws else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if name in ("to", "cpu", "as_tensor") and tensors and on_gpu(tensors[0]) != is_there:
            result = result.clone()
        for leaf in tree_leaves(result):
            if is_there and isinstance(leaf, Tensor):
                leaf.untyped_storage().on_gpu = True
        return result

    def _destination(self, name, leaves, tensors, kwargs):
        if any(map(names_gpu, leaves)):
            return True
        if (
            name == "cpu"
            or kwargs.get("device")
            or any(str(leaf) == "cpu" for leaf in leaves if isinstance(leaf, str | torch.device))
        ):
            return False
        if name in ("to", "copy_"):
            return on_gpu(tensors[-1 if name == "to" else 0])
        return any(map(on_gpu, tensors))

    def _check(self, name, args, kwargs, tensors, is_there):
        here = [tensor for tensor in tensors if not on_gpu(tensor) and tensor.ndim]
        is_mixed = bool(here) and any(map(on_gpu, tensors))
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            assert on_gpu(args[0]) or not is_there, "A CPU tensor is indexed from the GPU."
            assert not any(t is args[-1] for t in here if is_there and len(args) == 3), name
            is_mask = any(isinstance(i, Tensor) and i.dtype == torch.bool for i in indices)
            waits = is_there and (is_mixed or is_mask or any(isinstance(i, list) for i in indices))
        elif name in ("to", "copy_", "tensor", "as_tensor", "new_tensor"):
            makes = not tensors or name == "new_tensor"
            waits = is_there if makes else any(on_gpu(t) != is_there for t in tensors)
        else:
            assert not is_mixed or name in ("view_as", "expand_as"), f"{name} mixes devices."
            waits = name in WAITING and len(here) < len(tensors) and on_gpu(tensors[0])
        if name in ("numpy", "__array__"):
            assert kwargs.get("force") or not is_there, "NumPy cannot read the GPU."
        if generator := kwargs.get("generator"):
            assert (generator.device == GPU) == is_there, f"{name}'s generator is elsewhere."
        if waits:
            self.waits.append(name)
