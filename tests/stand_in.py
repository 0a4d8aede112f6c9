"""A stand-in for a GPU: it computes on the CPU, but keeps CUDA's rules about where tensors live.

It finds tensors on the wrong device and waits for the host. It says nothing of speed or precision.
"""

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


class StandIn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = []
        """The calls at which a real GPU would have made the host wait."""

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
