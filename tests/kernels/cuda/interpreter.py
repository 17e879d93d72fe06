"""Run Triton kernels on CPU tensors inside one scope.

`TRITON_INTERPRET=1` must be set before Triton is imported and then applies to the entire process, where it
would disable the compilation tests and the GPU tests. This module calls the same interpreter for each launch.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import triton
import triton.language as tl
from triton.runtime import interpreter


@cache
def _rewrite_function(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _call_device_function(jit_function, *arguments, **keyword_arguments):
    return _rewrite_function(jit_function.fn)(*arguments, **keyword_arguments)


def _run_kernel(kernel, *arguments, grid, warmup, **keyword_arguments):
    with ExitStack() as stack:
        # The executor patches `triton.language` only, but library functions such as `tl.sum` call its `core`.
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        # A GPU computes with infinities and NaN silently.
        stack.enter_context(np.errstate(all="ignore"))
        executor = interpreter.GridExecutor(_rewrite_function(kernel.fn), kernel.arg_names, grid)
        executor(*arguments, **keyword_arguments)


@contextmanager
def interpret_kernels() -> Iterator[None]:
    """Run every kernel launch under the Triton interpreter, which has no bf16 arithmetic."""
    # The interpreter of Triton 3.6 fails on loop bounds with current NumPy.
    pytest.importorskip("triton", minversion="3.9")
    with (
        patch.object(triton.JITFunction, "run", _run_kernel),
        patch.object(triton.JITFunction, "__call__", _call_device_function),
    ):
        yield
