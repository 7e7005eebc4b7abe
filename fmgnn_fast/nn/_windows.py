"""The sizes of a window that slides over an image, from the forms in which users give them."""

from collections.abc import Sequence

from fmgnn_fast.limits import as_count
from fmgnn_fast.ops._images import Pair

Size = int | Sequence[int]


def as_pair(name: str, value: Size, least: int = 1) -> Pair:
    """One whole number for both axes, or one for the height and one for the width."""
    parts = value if isinstance(value, Sequence) and not isinstance(value, str) else (value, value)
    if len(parts) != 2:
        raise ValueError(f"{name} must be one number or two, got {value!r}")
    return as_count(name, parts[0], least), as_count(name, parts[1], least)


def as_padding(padding: Size | str, kernel_size: Pair, stride: Pair, dilation: Pair) -> Pair:
    """A convolution's padding, which as in torch may be `"valid"` or `"same"`."""
    if not isinstance(padding, str):
        return as_pair("padding", padding, 0)
    if padding == "valid":
        return 0, 0
    if padding != "same":
        raise ValueError(f'padding must be numbers, "valid" or "same", got {padding!r}')
    high, wide = (step * (size - 1) for size, step in zip(kernel_size, dilation, strict=True))
    if stride != (1, 1) or high % 2 or wide % 2:
        raise ValueError('padding="same" needs a stride of 1, and a window with a middle pixel')
    return high // 2, wide // 2
