"""Host-side checks and conversions of kernel arguments. Kernels do not check bounds against tensor sizes."""

import triton
from torch import Tensor

# The smallest operand dimension of `tl.dot`.
MIN_PADDED_HEAD_DIMENSION = 16


def build_launch_options(warp_count: int, stage_count: int = 1) -> dict[str, int]:
    """Return the keyword arguments of a launch with `warp_count` warps and `stage_count` pipeline stages."""
    # Fused multiply-add is requested explicitly, because its default depends on the Triton version.
    return {"num_warps": warp_count, "num_stages": stage_count, "enable_fp_fusion": True}


def validate_shape(name: str, tensor: Tensor, expected_shape: tuple[int, ...]) -> None:
    if tensor.shape != expected_shape:
        raise ValueError(
            f"{name} must have shape {tuple(expected_shape)}, but has shape {tuple(tensor.shape)}."
        )


def make_rows_contiguous(matrix: Tensor) -> Tensor:
    """Return `matrix` with a column stride of 1. A view with any row stride is not copied."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def pad_head_dimension(inner_size: int, head_count: int) -> int:
    """Return the channel count of a tile: `inner_size / head_count`, rounded up to a power of two."""
    if inner_size % head_count:
        raise ValueError(f"The inner size {inner_size} must be a multiple of head_count={head_count}.")
    return max(MIN_PADDED_HEAD_DIMENSION, triton.next_power_of_2(inner_size // head_count))


def get_max_distance(bias_table: Tensor | None, head_count: int) -> int:
    """Return the `max_distance` of `bias_table`, `[head_count, 2 * max_distance + 1]`, or 0 for None."""
    if bias_table is None:
        return 0
    max_distance = max(1, bias_table.shape[-1] // 2)
    validate_shape("bias_table", bias_table, (head_count, 2 * max_distance + 1))
    return max_distance
