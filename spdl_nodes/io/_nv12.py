"""NV12 to RGB, by the kernel in csrc/cuda or by the same code on the CPU."""

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from spdl_nodes.io import _native_nv12

if TYPE_CHECKING:
    import torch

#: In the order of `Matrix` in csrc/yuv_matrix.h.
MATRICES = ("bt601", "bt709", "bt2020")
_MAX_SIDE = 1 << 16

#: Top, left, height and width.
Box: TypeAlias = tuple[int, int, int, int]


class Surface(NamedTuple):
    """Frames of a luma plane and a half-size plane of chroma pairs. Strides are in bytes."""

    luma: int
    chroma: int
    frame_stride: int
    pitch: int
    bits: int
    height: int
    width: int


def nv12_to_rgb(
    t: "torch.Tensor",
    matrix: Literal["bt601", "bt709", "bt2020"] = "bt709",
    full_range: bool = False,
    *,
    crop: Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    bgr: bool = False,
    out: "torch.Tensor | None" = None,
) -> "torch.Tensor":
    """Convert uint8 `(N, H*3/2, W)` frames to `(N, 3, H, W)`, in channels-last memory.

    It runs where `t` is. On a GPU it is one launch on the current stream, and does not wait.

        >>> nv12_to_rgb(torch.tensor([[[16, 235], [16, 235], [128, 128]]], dtype=torch.uint8))[0, 0]
        tensor([[  0, 255],
                [  0, 255]], dtype=torch.uint8)

    Args:
        t: H rows of luma, then H/2 rows of Cb, Cr pairs. Rows may be padded, as in `t[..., :W]`.
        matrix: The standard that the frames were encoded by.
        full_range: Whether levels run from 0 to 255, rather than from 16 to 235.
        crop: `(top, left, height, width)`, any of which may be odd.
        size: `(H, W)` to resize the crop to, bilinearly and with antialiasing.
        bgr: Put blue first.
        out: Where to write: a uint8 tensor on the same device, in any layout.
    """
    import torch

    if not isinstance(t, torch.Tensor) or t.dtype != torch.uint8:
        found = t.dtype if isinstance(t, torch.Tensor) else type(t).__name__
        raise TypeError(f"nv12_to_rgb takes a uint8 tensor, got {found}")
    if t.ndim != 3 or t.shape[1] % 3 or t.shape[2] % 2 or not all(t.shape[1:]):
        raise ValueError(
            f"nv12_to_rgb takes (N, H*3/2, W) frames with even H and W, got {tuple(t.shape)}; "
            "for an odd size, pad the frames and pass crop="
        )
    if t.device.type not in ("cpu", "cuda"):
        raise ValueError(f"nv12_to_rgb runs on the CPU and on CUDA, not on {t.device}")
    t = t if t.stride(2) == 1 else t.contiguous()
    height, width, pitch = t.shape[1] // 3 * 2, t.shape[2], t.stride(1)
    start = t.data_ptr()
    surface = Surface(start, start + height * pitch, t.stride(0), pitch, 8, height, width)
    box = _checked_box(crop, height, width)
    shape = (len(t), 3, *_checked_size(box[2:] if size is None else size))
    if out is None:
        out = t.new_empty((len(t), *shape[2:], 3)).permute(0, 3, 1, 2)
    else:
        _check_out(out, shape, t)
    job = make_job(surface, out, matrix, full_range, box, bgr=bgr)
    if t.is_cpu:
        job += (0, 0)  # The CPU's twin ignores the device and the stream.
        _native_nv12.convert(*job)
    else:
        from spdl_nodes.io._gpu import find_gpu

        gpu = find_gpu(t.device, "nv12_to_rgb")
        gpu.convert_nv12(job, gpu.current_stream())
    return out


def make_job(
    surface: Surface,
    out: "torch.Tensor",
    matrix: str,
    full_range: bool,
    crop: Sequence[int] | None = None,
    quarter_turns: int = 0,
    flip: bool = False,
    bgr: bool = False,
) -> tuple[Any, ...]:
    """Return the kernel's arguments: turn as `torch.rot90` does, crop, resize to `out`, flip."""
    if matrix not in MATRICES:
        raise ValueError(f"matrix must be 'bt601', 'bt709' or 'bt2020', got {matrix!r}")
    sides = (surface.height, surface.width)
    _checked_size(sides)
    whole_height, whole_width = sides[::-1] if quarter_turns % 2 else sides
    top, left, crop_height, crop_width = _checked_box(crop, whole_height, whole_width)
    frames, _, height, width = out.shape
    address, (frame, channel, row, column) = out.data_ptr(), out.stride()
    # The kernel knows only the stored orientation, so `out` is described as seen from there.
    if bgr:
        address, channel = address + 2 * channel, -channel
    if flip:
        address, column = address + (width - 1) * column, -column
    for _ in range(quarter_turns % 4):
        address, row, column = address + (height - 1) * row, column, -row
        top, left = left, whole_height - top - crop_height
        height, width, crop_height, crop_width = width, height, crop_width, crop_height
        whole_height, whole_width = whole_width, whole_height
    return (
        surface[:6],
        (top, left, crop_height, crop_width),
        address,
        (frame, channel, row, column),
        (frames, height, width),
        MATRICES.index(matrix),
        bool(full_range),
    )


def _whole_numbers(values: Any, count: int, name: str, form: str) -> tuple[int, ...]:
    try:
        numbers = tuple(map(operator.index, values))
    except TypeError:
        numbers = ()
    if len(numbers) != count:
        raise TypeError(f"{name} must be {form} in whole pixels, got {values!r}")
    return numbers


def _checked_box(crop: Sequence[int] | None, height: int, width: int) -> Box:
    if crop is None:
        return 0, 0, height, width
    top, left, rows, columns = _whole_numbers(crop, 4, "crop", "(top, left, height, width)")
    if not (0 <= top < top + rows <= height and 0 <= left < left + columns <= width):
        raise ValueError(
            f"crop={tuple(crop)} is not a (top, left, height, width) inside frames of height "
            f"{height} and width {width}"
        )
    return top, left, rows, columns


def _checked_size(size: Sequence[int]) -> tuple[int, ...]:
    sides = _whole_numbers(size, 2, "size", "(H, W)")
    if not all(1 <= side <= _MAX_SIDE for side in sides):
        raise ValueError(f"a frame's height and width must be from 1 to {_MAX_SIDE}, got {sides}")
    return sides


def _check_out(out: "torch.Tensor", shape: tuple[int, ...], t: "torch.Tensor") -> None:
    import torch

    if not isinstance(out, torch.Tensor):
        raise TypeError(f"out must be a tensor, got {type(out).__name__}")
    if (out.dtype, out.shape, out.device) != (t.dtype, shape, t.device):
        raise ValueError(
            f"out must be {t.dtype} {shape} on {t.device}, "
            f"got {out.dtype} {tuple(out.shape)} on {out.device}"
        )
    if not out.numel():
        return
    if any(stride == 0 and side > 1 for stride, side in zip(out.stride(), shape, strict=True)):
        raise ValueError("out is expanded, so its pixels share memory; pass out.contiguous()")
    if out.data_ptr() <= _last_byte(t) and t.data_ptr() <= _last_byte(out):
        raise ValueError("out overlaps the frames, which cannot be converted in place")


def _last_byte(tensor: "torch.Tensor") -> int:
    steps = zip(tensor.stride(), tensor.shape, strict=True)
    return tensor.data_ptr() + sum(stride * (side - 1) for stride, side in steps)
