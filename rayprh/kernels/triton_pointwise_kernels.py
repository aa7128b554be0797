# mypy: ignore-errors
"""The device code of `triton_pointwise`. A program processes tiles of ROWS rows of contiguous matrices."""

import triton
import triton.language as tl

from rayprh.kernels.triton_dropout import compute_keep_mask

_RUNTIME_ARGUMENTS = ["threshold", "row_count"]  # Compiled once for all values.


@triton.jit
def _apply_dropout(
    x, row_seeds, column_seeds, threshold, keep_scale, rows, columns, row_count, DIM: tl.constexpr
):
    if row_seeds is not None:
        loaded_row_seeds = tl.load(row_seeds + rows, rows < row_count)
        is_kept = compute_keep_mask(
            loaded_row_seeds, tl.load(column_seeds + columns, columns < DIM), threshold
        )
        x = tl.where(is_kept, x * keep_scale, 0.0)
    return x


@triton.jit
def _load_tile(matrix, rows, columns, row_count, DIM: tl.constexpr, STRIDE: tl.constexpr):
    is_valid = (rows < row_count)[:, None] & (columns < DIM)[None, :]
    return tl.load(matrix + rows[:, None] * STRIDE + columns[None, :], is_valid, 0.0).to(tl.float32)


@triton.jit
def _store_tile(matrix, tile, rows, columns, row_count, DIM: tl.constexpr):
    is_valid = (rows < row_count)[:, None] & (columns < DIM)[None, :]
    tl.store(matrix + rows[:, None] * DIM + columns[None, :], tile.to(matrix.dtype.element_ty), is_valid)


@triton.jit
def _load_vector(vector, columns, DIM: tl.constexpr):
    return tl.load(vector + columns, columns < DIM, 0.0)[None, :]


@triton.jit
def _standardize_rows(x, columns, DIM: tl.constexpr, EPSILON: tl.constexpr):
    """Return the rows of `x` with mean 0 and variance 1 over DIM columns, and their inverse std."""
    centered = tl.where((columns < DIM)[None, :], x - (tl.sum(x, 1) / DIM)[:, None], 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1) / DIM + EPSILON)[:, None]
    return centered * inverse_std, inverse_std


@triton.jit
def _compute_normal_cdf(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit(do_not_specialize=["source_rows", "destination_rows"])
def copy_resized(
    source, destination, source_rows, destination_rows, SOURCE_DIM: tl.constexpr,
    DESTINATION_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Copy a matrix into one of another size and dtype, cropping it or padding it with zeros."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tile = _load_tile(source, rows, columns, source_rows, SOURCE_DIM, SOURCE_DIM)
    _store_tile(destination, tile, rows, columns, destination_rows, DESTINATION_DIM)


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def compute_add_norm(
    residual, update, update_bias, norm_weight, norm_bias, new_residual, normalized, row_seeds,
    column_seeds, threshold, keep_scale, row_count, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    EPSILON: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write `new_residual` unless `update` is None, and `normalized` unless `norm_weight` is None."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    x = _load_tile(residual, rows, columns, row_count, DIM, DIM)
    if update is not None:
        biased_update = _load_tile(update, rows, columns, row_count, DIM, PADDED_DIM) + _load_vector(
            update_bias, columns, DIM
        )
        x += _apply_dropout(
            biased_update, row_seeds, column_seeds, threshold, keep_scale, rows, columns, row_count, DIM
        )
        _store_tile(new_residual, x, rows, columns, row_count, DIM)
    if norm_weight is not None:
        x, _ = _standardize_rows(x, columns, DIM, EPSILON)
        x = x * _load_vector(norm_weight, columns, DIM) + _load_vector(norm_bias, columns, DIM)
        _store_tile(normalized, x, rows, columns, row_count, PADDED_DIM)


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def compute_add_norm_gradients(
    new_residual, norm_weight, new_residual_gradient, normalized_gradient, residual_gradient,
    update_gradient, partial_sums, row_seeds, column_seeds, threshold, keep_scale, row_count,
    DIM: tl.constexpr, PADDED_DIM: tl.constexpr, EPSILON: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    """`partial_sums` (programs, 3, DIM) receives the gradients of the update bias and norm parameters."""
    columns = tl.arange(0, COLUMNS)
    update_bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    weight_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        rows = (tl.program_id(0).to(tl.int64) * TILES + tile) * ROWS + tl.arange(0, ROWS)
        gradient = _load_tile(new_residual_gradient, rows, columns, row_count, DIM, DIM)
        if norm_weight is not None:
            x = _load_tile(new_residual, rows, columns, row_count, DIM, DIM)
            upstream = _load_tile(normalized_gradient, rows, columns, row_count, DIM, PADDED_DIM)
            x, inverse_std = _standardize_rows(x, columns, DIM, EPSILON)
            weight_sum += upstream * x
            bias_sum += upstream
            upstream *= _load_vector(norm_weight, columns, DIM)
            projection = (tl.sum(upstream, 1)[:, None] + x * tl.sum(upstream * x, 1)[:, None]) / DIM
            gradient += tl.where((columns < DIM)[None, :], (upstream - projection) * inverse_std, 0.0)
        _store_tile(residual_gradient, gradient, rows, columns, row_count, DIM)
        if update_gradient is not None:
            gradient = _apply_dropout(
                gradient, row_seeds, column_seeds, threshold, keep_scale, rows, columns, row_count, DIM
            )
            update_bias_sum += gradient
            _store_tile(update_gradient, gradient, rows, columns, row_count, PADDED_DIM)
    pointers = partial_sums + tl.program_id(0).to(tl.int64) * 3 * DIM + columns
    tl.store(pointers, tl.sum(update_bias_sum, 0), columns < DIM)
    tl.store(pointers + DIM, tl.sum(weight_sum, 0), columns < DIM)
    tl.store(pointers + 2 * DIM, tl.sum(bias_sum, 0), columns < DIM)


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def compute_gelu(
    inputs, bias, output, row_seeds, column_seeds, threshold, keep_scale, row_count, DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write `output` = dropout(GELU(`inputs` + `bias`))."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = _load_tile(inputs, rows, columns, row_count, DIM, DIM) + _load_vector(bias, columns, DIM)
    x *= _compute_normal_cdf(x)
    x = _apply_dropout(x, row_seeds, column_seeds, threshold, keep_scale, rows, columns, row_count, DIM)
    _store_tile(output, x, rows, columns, row_count, DIM)


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def compute_gelu_gradients(
    inputs, bias, output_gradient, input_gradient, partial_sums, row_seeds, column_seeds, threshold,
    keep_scale, row_count, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
):  # fmt: skip
    """`partial_sums` (programs, DIM) receives the gradient of `bias`."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        rows = (tl.program_id(0).to(tl.int64) * TILES + tile) * ROWS + tl.arange(0, ROWS)
        x = _load_tile(inputs, rows, columns, row_count, DIM, DIM) + _load_vector(bias, columns, DIM)
        gradient = _load_tile(output_gradient, rows, columns, row_count, DIM, DIM)
        gradient *= _compute_normal_cdf(x) + x * tl.exp2(-0.7213475204444817 * x * x) * 0.3989422804014327
        gradient = _apply_dropout(
            gradient, row_seeds, column_seeds, threshold, keep_scale, rows, columns, row_count, DIM
        )
        bias_sum += gradient
        _store_tile(input_gradient, gradient, rows, columns, row_count, DIM)
    tl.store(partial_sums + tl.program_id(0).to(tl.int64) * DIM + columns, tl.sum(bias_sum, 0), columns < DIM)
