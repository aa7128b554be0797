"""The dense form of the Triton kernels' dropout masks."""


def expand_dropout_mask(mask, shape):
    """Return each element's factor, for a tensor of `shape` whose last dimension is the mask's columns."""
    if mask.row_seeds is None:
        return 1.0
    products = mask.row_seeds.long()[:, None] * mask.column_seeds.long()
    signed_products = (products + 2**31) % 2**32 - 2**31
    return (signed_products >= mask.threshold).view(shape) * mask.keep_scale
