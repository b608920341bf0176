#!/usr/bin/env bash
# Usage: scripts/setup.sh [EXTRA...]
# Makes .venv hold this checkout, built, with the named extras of pyproject.toml.
# Written for bash 3.2, which macOS ships.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/system_packages.sh

fail() {
    echo "Set-up stopped: $*" >&2
    exit 1
}

# pip is the last thing that goes into a new environment, so an interrupted one fails this.
venv_works() {
    is_recent_python .venv/bin/python && .venv/bin/python -m pip --version >/dev/null 2>&1
}

find_python() {
    local candidate
    for candidate in "${PYTHON:-}" .venv/bin/python python3 python3.{13,12,11,14} python; do
        if is_recent_python "$candidate"; then
            # An environment's base interpreter outlives the environment.
            "$candidate" -c 'import os, sys; print(os.path.realpath(sys._base_executable))'
            return
        fi
    done
}

if [ -n "${PYTHON:-}" ] && ! is_recent_python "$PYTHON"; then
    fail "PYTHON=$PYTHON is not Python 3.11 or later. Name one that is, or leave PYTHON unset."
fi

if [ "$(uname)" = Darwin ] && command -v brew >/dev/null; then
    brew_prefix=$(brew --prefix) # Apple's compiler does not look there by itself.
    export CPPFLAGS="${CPPFLAGS:-} -I$brew_prefix/include" LDFLAGS="${LDFLAGS:-} -L$brew_prefix/lib"
fi

python=$(find_python)
if [ -n "$(missing_parts "$python")" ]; then
    # A failed installation is not tried again on each run once the project works without it.
    if [ -e .venv/.built ]; then retry=no; else retry=yes; fi
    install_parts "$python" "$retry"
    python=$(find_python)
fi
missing=$(missing_parts "$python")
for part in $missing; do
    case $part in
    libjpeg) echo "Going on without libjpeg-turbo's headers: JPEG decoding will be slower." >&2 ;;
    ffmpeg) echo "Going on without FFmpeg: images do not need it, audio and video do." >&2 ;;
    *) fail "missing $(describe_part "$part"). Install that, then run make again." ;;
    esac
done

if ! venv_works; then
    echo "Creating .venv with $python"
    "$python" -m venv --clear .venv
elif [ "$(PYTHON='' find_python)" != "$python" ]; then
    fail ".venv was made by another Python than PYTHON=$PYTHON. To switch, first run: rm -r .venv"
fi

# The build looks for ninja on PATH.
PATH="$PWD/.venv/bin:$PATH" exec .venv/bin/python scripts/install.py --missing "$missing" "$@"
