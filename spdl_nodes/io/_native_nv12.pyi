def convert(
    source: tuple[int, int, int, int, int, int],
    crop: tuple[int, int, int, int],
    out: int,
    out_strides: tuple[int, int, int, int],
    out_shape: tuple[int, int, int],
    matrix: int,
    full_range: bool,
    device: int,
    stream: int,
    /,
) -> None:
    """Run a job of `_nv12.make_job` without the GIL. `_native_cuda` has the same function."""
