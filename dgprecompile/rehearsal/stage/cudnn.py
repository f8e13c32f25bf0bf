"""Stands in for cuDNN, which cannot start on the dry device. Vision towers use it, and none of its kernels is baked."""

import warnings
from functools import partial
from typing import Any

from dgprecompile.core.imports import AfterImport

_OPERATORS = ("convolution", "_scaled_dot_product_cudnn_attention")
_libraries: list[Any] = []  # torch drops a kernel along with its library


def _with_empty_results(torch: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
    def on(device: Any, values: Any) -> Any:
        like = partial(torch.empty_like, device=device)
        return torch.utils._pytree.tree_map_only(torch.Tensor, like, values)

    return on(args[0].device, operator(*on("meta", args), **kwargs))


def _replace_kernels(torch: Any) -> None:
    """Replace them in torch's dispatcher, so that torch.compile still traces what it would in a server."""
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for name in _OPERATORS:
            library.impl(name, partial(_with_empty_results, torch, getattr(torch.ops.aten, name).default), "CUDA")


def install() -> None:
    AfterImport(["torch"], _replace_kernels)
