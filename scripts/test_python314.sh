#!/usr/bin/env bash
# Runs the tests of the engine and of the native modules on Python 3.14 and free-threaded 3.14t.
# The interpreters come from conda-forge, into .venv-3.14 and .venv-3.14t.
set -euo pipefail
cd "$(dirname "$0")/.."

conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "This needs micromamba, mamba or conda on PATH, to install Python 3.14." >&2
    exit 1
}

# Only what these tests need: some of the `test` extra has no wheels for 3.14t.
packages=(pytest pytest-timeout pytest-xdist pillow torchvision psutil scipy soundfile protobuf)
packages+=(pandas tifffile)

for version in 3.14 3.14t; do
    prefix=$PWD/.venv-$version
    python=$prefix/bin/python
    if [ ! -x "$python" ]; then
        "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge \
            "python=3.14.*=*_cp${version/./}" pip
    fi
    "$python" -m pip install -q torch setuptools ninja
    PATH="$prefix/bin:$PATH" "$python" -m pip install -q --no-build-isolation -e . "${packages[@]}"
    if [ "$version" = 3.14t ]; then
        # Importing a module that does not declare itself safe would turn the GIL back on.
        "$python" -c 'import sys
from spdl_nodes.io import _native_formats, _native_image, _native_ranges
sys.exit(sys._is_gil_enabled())'
        export PYTHON_GIL=0
        # Polars has no wheels for it.
        set -- --deselect test/nodes/test_habits.py::test_a_polars_frame_gives_its_rows "$@"
    else
        "$python" -m pip install -q polars
    fi
    "$python" -m pytest test/nodes test/image test/formats "$@"
done
