"""The full check: imports the job's stack, and runs a convolution and attention on the node's first GPU.

Built into gpulaunch, and run by the job's interpreter with the framework, that GPU's ordinal or "cpu", and the modules
to import. It announces each step before taking it, so that a crash names the step.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

REPORT = os.fdopen(os.dup(1), "w", buffering=1)


class WrongValuesError(Exception):
    pass


def step(name: str, action: Callable[[], object]) -> bool:
    print("gpulaunch", json.dumps({"step": name}), file=REPORT)
    problem = ""
    try:
        action()
    except (Exception, SystemExit) as error:
        problem = f"{type(error).__name__}: {error}"[:600]
    print("gpulaunch", json.dumps({"step": name, "done": True, "problem": problem}), file=REPORT)
    return not problem


def compare(result: Any, expected: Any) -> None:  # noqa: ANN401
    """Loose enough for half precision, and far too tight for garbage."""
    error = float(abs(result - expected).max() / abs(expected).max())
    if not error < 0.05:
        raise WrongValuesError(f"the GPU's result is {error:.0%} away from the processor's")


def torch_steps(ordinal: int) -> dict[str, Callable[[], None]]:
    torch: Any = importlib.import_module("torch")
    functional = torch.nn.functional

    def on_both(operation: Callable[..., Any], *shapes: tuple[int, ...]) -> None:
        inputs = [torch.randn(shape).half() for shape in shapes]
        result = operation(*(tensor.cuda(ordinal) for tensor in inputs)).float().cpu()
        compare(result, operation(*(tensor.float() for tensor in inputs)))

    def attend_with_cudnn(query: Any, key: Any, value: Any) -> Any:  # noqa: ANN401
        if not query.is_cuda:
            return functional.scaled_dot_product_attention(query, key, value)
        attention = importlib.import_module("torch.nn.attention")
        with attention.sdpa_kernel([attention.SDPBackend.CUDNN_ATTENTION, attention.SDPBackend.MATH]):
            return functional.scaled_dot_product_attention(query, key, value)

    heads = [(2, 4, 128, 64)] * 3
    steps: dict[str, Callable[[], None]] = {
        # A convolution alone does not make torch compare cuDNN's version with its own.
        "cuDNN": torch.backends.cudnn.version,
        "convolution": partial(on_both, functional.conv2d, (4, 16, 32, 32), (32, 16, 3, 3)),
    }
    if hasattr(functional, "scaled_dot_product_attention"):
        steps["attention"] = partial(on_both, functional.scaled_dot_product_attention, *heads)
    if hasattr(torch.backends.cuda, "can_use_cudnn_attention"):
        steps["cuDNN attention"] = partial(on_both, attend_with_cudnn, *heads)
    return steps


def jax_steps(ordinal: int) -> dict[str, Callable[[], None]]:
    jax: Any = importlib.import_module("jax")
    numpy: Any = importlib.import_module("numpy")

    def on_both(operation: Callable[..., Any], *shapes: tuple[int, ...]) -> None:
        inputs = [numpy.random.randn(*shape).astype("float32") for shape in shapes]
        devices = jax.devices("gpu")[ordinal], jax.devices("cpu")[0]
        gpu, cpu = (numpy.asarray(operation(*jax.device_put(inputs, device))) for device in devices)
        compare(gpu, cpu)

    convolve = partial(jax.lax.conv, window_strides=(1, 1), padding="SAME")
    steps: dict[str, Callable[[], None]] = {"convolution": partial(on_both, convolve, (4, 16, 32, 32), (32, 16, 3, 3))}
    if hasattr(jax.nn, "dot_product_attention"):
        steps["attention"] = partial(on_both, jax.nn.dot_product_attention, *[(2, 128, 4, 64)] * 3)
    return steps


def main(framework: str, device: str, *modules: str) -> None:
    os.dup2(2, 1)
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_PLATFORMS="")
    if not step(f"import {framework}", partial(importlib.import_module, framework)):
        return
    if device != "cpu":
        for name, action in (torch_steps if framework == "torch" else jax_steps)(int(device)).items():
            step(name, action)
    for module in modules:
        step(f"import {module}", partial(importlib.import_module, module))


main(*sys.argv[1:])
print("gpulaunch", json.dumps({"step": ""}), file=REPORT)
