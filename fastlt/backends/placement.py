"""Arrays that live on a GPU, as the rest of the package meets them. Only meeting one imports the CUDA back end."""

import warnings
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar

import numpy as np

Method = TypeVar("Method", bound=Callable[..., Any])


def is_on_gpu(X: Any) -> bool:
    if X is None or type(X) is np.ndarray:
        return False
    # A torch tensor that needs gradients raises when asked for the interface.
    return getattr(X, "is_cuda", False) is True or hasattr(X, "__cuda_array_interface__")


def gpu_arrays() -> Any:
    return import_module("fastlt.backends.cuda.foreign")


def unwrapped(values: Any) -> Any:
    """A CPU tensor of torch as a NumPy view. scikit-learn would widen float32, and fail on one that needs gradients."""
    if getattr(values, "is_cpu", False) is not True or not hasattr(values, "detach"):
        return values
    return (values.double() if str(values.dtype) == "torch.bfloat16" else values).detach().numpy()


def to_host(values: Any) -> Any:
    """Labels, targets or weights as NumPy has them, if they were on a GPU or in a tensor."""
    return gpu_arrays().to_host(values) if is_on_gpu(values) else unwrapped(values)


def answers_in_kind(method: Method) -> Method:
    """For a method of X: given an array on a GPU, it returns one of the same library."""

    @wraps(method)
    def answer(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_on_gpu(X):
            return method(self, X, *args, **kwargs)
        return gpu_arrays().from_host(method(self, gpu_arrays().as_matrix(X, "X"), *args, **kwargs), X)

    return answer  # type: ignore[return-value]


def device_for_prediction(device: str | None) -> str | None:
    """A fitted model is only numbers, so one that came from a GPU still predicts on a machine that has none."""
    if device == "cuda":
        try:
            import_module("fastlt.backends.cuda.driver").get_device(0)
        except RuntimeError as error:
            warnings.warn(
                f"Predicting on the CPU, because {error}. set_params(device='cpu') silences this.", stacklevel=2
            )
            return "cpu"
    return device
