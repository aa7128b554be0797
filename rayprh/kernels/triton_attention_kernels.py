# mypy: ignore-errors
"""The device code of `triton_attention`, which documents the shapes and the tiling.

`logsumexp` (B, h, Q, P) is in base 2. `delta`, of the same shape, is the dot product of each query's output
and its gradient. Positions beyond a tile's valid tokens are clamped for loads, and masked afterwards.
"""

import triton
import triton.language as tl

from rayprh.kernels.triton_dropout import compute_keep_mask

_LOG2_E = tl.constexpr(1.4426950408889634)
_RUNTIME_ARGUMENTS = ["threshold", "frame_count", "first_query_frame"]  # Compiled once for all values.


@triton.jit
def _locate_own_tile(first_frame, frame_count, TOKENS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """Return this program's batch index, head, frame, tokens and mask of valid tokens."""
    TILE_COUNT: tl.constexpr = (TOKENS + SIZE - 1) // SIZE
    index = tl.program_id(0) // TILE_COUNT
    tokens = tl.program_id(0) % TILE_COUNT * SIZE + tl.arange(0, SIZE)
    frame = first_frame + index % (frame_count - first_frame)
    index = index // (frame_count - first_frame)
    return (
        (index // HEADS).to(tl.int64),
        index % HEADS,
        frame,
        tl.minimum(tokens, TOKENS - 1),
        tokens < TOKENS,
    )


@triton.jit
def _count_loop_tiles(
    frame_count, TOKENS: tl.constexpr, LOOP_TILE: tl.constexpr, SIZE: tl.constexpr, IS_REMAINDER: tl.constexpr
):
    if IS_REMAINDER:
        tile_count = (frame_count * (TOKENS % LOOP_TILE) + SIZE - 1) // SIZE
    else:
        tile_count = frame_count * (TOKENS // LOOP_TILE)
    return tile_count


@triton.jit
def _locate_loop_tile(
    index,
    frame_count,
    TOKENS: tl.constexpr,
    LOOP_TILE: tl.constexpr,
    SIZE: tl.constexpr,
    IS_REMAINDER: tl.constexpr,
):
    """Return the frames, tokens and mask of valid tokens of tile `index`, among `frame_count` frames."""
    if IS_REMAINDER:
        positions = index * SIZE + tl.arange(0, SIZE)
        frames = positions // (TOKENS % LOOP_TILE)
        tokens = TOKENS // LOOP_TILE * LOOP_TILE + positions % (TOKENS % LOOP_TILE)
        is_valid = frames < frame_count
        frames = tl.minimum(frames, frame_count - 1)
    else:
        frames = index // (TOKENS // LOOP_TILE)
        tokens = index % (TOKENS // LOOP_TILE) * SIZE + tl.arange(0, SIZE)
        is_valid = tokens < TOKENS
    return frames, tokens, is_valid


@triton.jit
def _get_pointers(base, frames, frame_stride, tokens, TOKEN_STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr):
    rows = base + frames.to(tl.int64) * frame_stride + tokens * TOKEN_STRIDE
    return rows[:, None] + tl.arange(0, HEAD_DIM)[None, :]


@triton.jit
def _accumulate_output(
    output, maximum, total, q, keys, frame_stride, visible_frames, query_seeds, column_seeds, threshold,
    TOKENS: tl.constexpr, DIM: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr,
    LOOP_TILE: tl.constexpr, SIZE: tl.constexpr, IS_REMAINDER: tl.constexpr,
):  # fmt: skip
    for index in range(_count_loop_tiles(visible_frames, TOKENS, LOOP_TILE, SIZE, IS_REMAINDER)):
        frames, tokens, is_valid = _locate_loop_tile(
            index, visible_frames, TOKENS, LOOP_TILE, SIZE, IS_REMAINDER
        )
        pointers = _get_pointers(keys, frames, frame_stride, tokens, 3 * DIM, HEAD_DIM)
        scores = tl.dot(q, tl.trans(tl.load(pointers)))
        if IS_REMAINDER:
            scores = tl.where(is_valid[None, :], scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1) * (SCALE * _LOG2_E))
        weights = tl.exp2(scores * (SCALE * _LOG2_E) - new_maximum[:, None])
        correction = tl.exp2(maximum - new_maximum)
        total = total * correction + tl.sum(weights, 1)
        maximum = new_maximum
        if column_seeds is not None:
            key_seeds = tl.load(column_seeds + frames * TOKENS + tokens)
            weights = tl.where(compute_keep_mask(query_seeds, key_seeds, threshold), weights, 0.0)
        output = tl.dot(weights.to(q.dtype), tl.load(pointers + DIM), output * correction[:, None])
    return output, maximum, total


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def compute_output(
    qkv, output, logsumexp, row_seeds, column_seeds, threshold, keep_scale, batch_stride, frame_stride,
    frame_count, first_query_frame, TOKENS: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    SCALE: tl.constexpr, OWN_TILE: tl.constexpr, LOOP_TILE: tl.constexpr, REMAINDER_TILE: tl.constexpr,
):  # fmt: skip
    """Write `output` and `logsumexp` for one tile of queries, with an online softmax."""
    DIM: tl.constexpr = HEADS * HEAD_DIM
    batch, head, frame, tokens, is_valid = _locate_own_tile(
        first_query_frame, frame_count, TOKENS, HEADS, OWN_TILE
    )
    query_frames, query_frame = frame_count - first_query_frame, frame - first_query_frame
    rows = ((batch * HEADS + head) * query_frames + query_frame) * TOKENS + tokens
    qkv += batch * batch_stride + head * HEAD_DIM
    q = tl.load(_get_pointers(qkv, frame, frame_stride, tokens, 3 * DIM, HEAD_DIM))
    query_seeds = tokens
    if row_seeds is not None:
        query_seeds = tl.load(row_seeds + rows)
    result = tl.zeros((OWN_TILE, HEAD_DIM), tl.float32)
    maximum = tl.full((OWN_TILE,), float("-inf"), tl.float32)
    total = tl.zeros((OWN_TILE,), tl.float32)
    if TOKENS >= LOOP_TILE:
        result, maximum, total = _accumulate_output(
            result, maximum, total, q, qkv + DIM, frame_stride, frame + 1, query_seeds, column_seeds,
            threshold, TOKENS, DIM, HEAD_DIM, SCALE, LOOP_TILE, LOOP_TILE, False,
        )  # fmt: skip
    if TOKENS % LOOP_TILE > 0:
        result, maximum, total = _accumulate_output(
            result, maximum, total, q, qkv + DIM, frame_stride, frame + 1, query_seeds, column_seeds,
            threshold, TOKENS, DIM, HEAD_DIM, SCALE, LOOP_TILE, REMAINDER_TILE, True,
        )  # fmt: skip
    output += batch * query_frames * TOKENS * DIM + head * HEAD_DIM
    pointers = _get_pointers(output, query_frame, TOKENS * DIM, tokens, DIM, HEAD_DIM)
    tl.store(pointers, (result * (keep_scale / total)[:, None]).to(q.dtype), is_valid[:, None])
    tl.store(logsumexp + rows, maximum + tl.log2(total), is_valid)


@triton.jit
def _accumulate_query_gradient(
    gradient, q, output_gradient, logsumexp, delta, keys, frame_stride, visible_frames, query_seeds,
    column_seeds, threshold, TOKENS: tl.constexpr, DIM: tl.constexpr, HEAD_DIM: tl.constexpr,
    SCALE: tl.constexpr, LOOP_TILE: tl.constexpr, SIZE: tl.constexpr, IS_REMAINDER: tl.constexpr,
):  # fmt: skip
    for index in range(_count_loop_tiles(visible_frames, TOKENS, LOOP_TILE, SIZE, IS_REMAINDER)):
        frames, tokens, is_valid = _locate_loop_tile(
            index, visible_frames, TOKENS, LOOP_TILE, SIZE, IS_REMAINDER
        )
        pointers = _get_pointers(keys, frames, frame_stride, tokens, 3 * DIM, HEAD_DIM)
        k = tl.load(pointers)
        weights = tl.exp2(tl.dot(q, tl.trans(k)) * (SCALE * _LOG2_E) - logsumexp[:, None])
        if IS_REMAINDER:
            weights = tl.where(is_valid[None, :], weights, 0.0)
        weight_gradient = tl.dot(output_gradient, tl.trans(tl.load(pointers + DIM)))
        if column_seeds is not None:
            key_seeds = tl.load(column_seeds + frames * TOKENS + tokens)
            weight_gradient = tl.where(
                compute_keep_mask(query_seeds, key_seeds, threshold), weight_gradient, 0.0
            )
        gradient = tl.dot((weights * (weight_gradient - delta[:, None])).to(q.dtype), k, gradient)
    return gradient


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def compute_query_gradient(
    qkv, output, logsumexp, output_gradient, delta, qkv_gradient, row_seeds, column_seeds, threshold,
    keep_scale, batch_stride, frame_stride, frame_count, first_query_frame, TOKENS: tl.constexpr,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr, OWN_TILE: tl.constexpr,
    LOOP_TILE: tl.constexpr, REMAINDER_TILE: tl.constexpr,
):  # fmt: skip
    """Write the gradient of one tile of queries, and their `delta` divided by `keep_scale`."""
    DIM: tl.constexpr = HEADS * HEAD_DIM
    batch, head, frame, tokens, is_valid = _locate_own_tile(
        first_query_frame, frame_count, TOKENS, HEADS, OWN_TILE
    )
    query_frames, query_frame = frame_count - first_query_frame, frame - first_query_frame
    rows = ((batch * HEADS + head) * query_frames + query_frame) * TOKENS + tokens
    qkv += batch * batch_stride + head * HEAD_DIM
    q = tl.load(_get_pointers(qkv, frame, frame_stride, tokens, 3 * DIM, HEAD_DIM))
    offset = batch * query_frames * TOKENS * DIM + head * HEAD_DIM
    output_tile = tl.load(_get_pointers(output + offset, query_frame, TOKENS * DIM, tokens, DIM, HEAD_DIM))
    upstream = tl.load(
        _get_pointers(output_gradient + offset, query_frame, TOKENS * DIM, tokens, DIM, HEAD_DIM)
    )
    row_delta = tl.sum(output_tile.to(tl.float32) * upstream.to(tl.float32), 1) / keep_scale
    tl.store(delta + rows, row_delta, is_valid)
    row_logsumexp = tl.load(logsumexp + rows)
    query_seeds = tokens
    if row_seeds is not None:
        query_seeds = tl.load(row_seeds + rows)
    gradient = tl.zeros((OWN_TILE, HEAD_DIM), tl.float32)
    if TOKENS >= LOOP_TILE:
        gradient = _accumulate_query_gradient(
            gradient, q, upstream, row_logsumexp, row_delta, qkv + DIM, frame_stride, frame + 1,
            query_seeds, column_seeds, threshold, TOKENS, DIM, HEAD_DIM, SCALE, LOOP_TILE, LOOP_TILE, False,
        )  # fmt: skip
    if TOKENS % LOOP_TILE > 0:
        gradient = _accumulate_query_gradient(
            gradient, q, upstream, row_logsumexp, row_delta, qkv + DIM, frame_stride, frame + 1,
            query_seeds, column_seeds, threshold, TOKENS, DIM, HEAD_DIM, SCALE, LOOP_TILE, REMAINDER_TILE,
            True,
        )  # fmt: skip
    qkv_gradient += batch * frame_count * TOKENS * 3 * DIM + head * HEAD_DIM
    pointers = _get_pointers(qkv_gradient, frame, TOKENS * 3 * DIM, tokens, 3 * DIM, HEAD_DIM)
    tl.store(pointers, (gradient * (SCALE * keep_scale)).to(q.dtype), is_valid[:, None])


@triton.jit
def _accumulate_key_value_gradients(
    k_gradient, v_gradient, k, v, queries, frame_stride, output_gradient, logsumexp, delta, first_row,
    query_frames, row_seeds, key_seeds, threshold, TOKENS: tl.constexpr, DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr, SCALE: tl.constexpr, LOOP_TILE: tl.constexpr, SIZE: tl.constexpr,
    IS_REMAINDER: tl.constexpr,
):  # fmt: skip
    for index in range(_count_loop_tiles(query_frames, TOKENS, LOOP_TILE, SIZE, IS_REMAINDER)):
        frames, tokens, is_valid = _locate_loop_tile(
            index, query_frames, TOKENS, LOOP_TILE, SIZE, IS_REMAINDER
        )
        rows = first_row + frames * TOKENS + tokens
        q = tl.load(_get_pointers(queries, frames, frame_stride, tokens, 3 * DIM, HEAD_DIM))
        upstream = tl.load(_get_pointers(output_gradient, frames, TOKENS * DIM, tokens, DIM, HEAD_DIM))
        # Transposed: one row per key, and one column per query.
        weights = tl.exp2(tl.dot(k, tl.trans(q)) * (SCALE * _LOG2_E) - tl.load(logsumexp + rows)[None, :])
        if IS_REMAINDER:
            weights = tl.where(is_valid[None, :], weights, 0.0)
        kept_weights = weights
        if row_seeds is not None:
            kept_weights = tl.where(
                compute_keep_mask(key_seeds, tl.load(row_seeds + rows), threshold), weights, 0.0
            )
        v_gradient = tl.dot(kept_weights.to(q.dtype), upstream, v_gradient)
        score_gradient = (
            kept_weights * tl.dot(v, tl.trans(upstream)) - weights * tl.load(delta + rows)[None, :]
        )
        k_gradient = tl.dot(score_gradient.to(q.dtype), q, k_gradient)
    return k_gradient, v_gradient


@triton.jit(do_not_specialize=_RUNTIME_ARGUMENTS)
def compute_key_value_gradients(
    qkv, output, logsumexp, output_gradient, delta, qkv_gradient, row_seeds, column_seeds, threshold,
    keep_scale, batch_stride, frame_stride, frame_count, first_query_frame, TOKENS: tl.constexpr,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, SCALE: tl.constexpr, OWN_TILE: tl.constexpr,
    LOOP_TILE: tl.constexpr, REMAINDER_TILE: tl.constexpr,
):  # fmt: skip
    """Write the gradients of one tile of keys and values. `compute_query_gradient` must run first."""
    DIM: tl.constexpr = HEADS * HEAD_DIM
    batch, head, frame, tokens, is_valid = _locate_own_tile(0, frame_count, TOKENS, HEADS, OWN_TILE)
    qkv += batch * batch_stride + head * HEAD_DIM
    pointers = _get_pointers(qkv + DIM, frame, frame_stride, tokens, 3 * DIM, HEAD_DIM)
    k, v = tl.load(pointers), tl.load(pointers + DIM)
    key_seeds = tokens
    if column_seeds is not None:
        key_seeds = tl.load(column_seeds + frame * TOKENS + tokens)
    # The loop starts at the first query frame that attends to these keys.
    first_frame = tl.maximum(frame, first_query_frame)
    query_frames, skipped_frames = frame_count - first_query_frame, first_frame - first_query_frame
    queries = qkv + first_frame.to(tl.int64) * frame_stride
    output_gradient += (batch * query_frames + skipped_frames) * TOKENS * DIM + head * HEAD_DIM
    first_row = ((batch * HEADS + head) * query_frames + skipped_frames) * TOKENS
    k_gradient = tl.zeros((OWN_TILE, HEAD_DIM), tl.float32)
    v_gradient = tl.zeros((OWN_TILE, HEAD_DIM), tl.float32)
    if TOKENS >= LOOP_TILE:
        k_gradient, v_gradient = _accumulate_key_value_gradients(
            k_gradient, v_gradient, k, v, queries, frame_stride, output_gradient, logsumexp, delta,
            first_row, frame_count - first_frame, row_seeds, key_seeds, threshold, TOKENS, DIM, HEAD_DIM,
            SCALE, LOOP_TILE, LOOP_TILE, False,
        )  # fmt: skip
    if TOKENS % LOOP_TILE > 0:
        k_gradient, v_gradient = _accumulate_key_value_gradients(
            k_gradient, v_gradient, k, v, queries, frame_stride, output_gradient, logsumexp, delta,
            first_row, frame_count - first_frame, row_seeds, key_seeds, threshold, TOKENS, DIM, HEAD_DIM,
            SCALE, LOOP_TILE, REMAINDER_TILE, True,
        )  # fmt: skip
    qkv_gradient += batch * frame_count * TOKENS * 3 * DIM + DIM + head * HEAD_DIM
    pointers = _get_pointers(qkv_gradient, frame, TOKENS * 3 * DIM, tokens, 3 * DIM, HEAD_DIM)
    tl.store(pointers, (k_gradient * (SCALE * keep_scale)).to(k.dtype), is_valid[:, None])
    tl.store(pointers + DIM, (v_gradient * keep_scale).to(k.dtype), is_valid[:, None])
