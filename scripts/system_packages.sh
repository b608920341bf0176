# shellcheck shell=bash
# Finds and installs the system packages that the build needs. Sourced by setup.sh.

compiles() {
    # shellcheck disable=SC2086 # These variables hold lists of words.
    printf '%b' "$1" | ${CXX:-c++} ${CPPFLAGS:-} -x c++ -fsyntax-only - 2>/dev/null
}

is_recent_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

has_headers_and_venv() {
    "$1" - 2>/dev/null <<'PYTHON'
import ensurepip, os, sys, sysconfig
sys.exit(not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")))
PYTHON
}

# Prints the parts that this machine lacks, given its Python (empty if it has none).
missing_parts() {
    if [ -z "$1" ]; then
        echo python
    elif ! has_headers_and_venv "$1"; then
        echo python-dev
    fi
    compiles '#include <cstdio>\n' || echo compiler
    compiles '#include <cstdio>\n#include <jpeglib.h>
        static_assert(LIBJPEG_TURBO_VERSION_NUMBER >= 2001000, "");' || echo libjpeg
    command -v ffmpeg >/dev/null || echo ffmpeg
}

describe_part() {
    case $1 in
    python) echo "Python 3.11 or later" ;;
    python-dev) echo "Python's headers and venv module" ;;
    compiler) echo "a C++ compiler" ;;
    libjpeg) echo "the headers of libjpeg-turbo 2.1 or later" ;;
    ffmpeg) echo "FFmpeg" ;;
    esac
}

# Prints the packages that give part $2 under package manager $1, for the Python $3.
packages_for() {
    local python=python3
    if [ -n "$3" ]; then
        python=$("$3" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
    elif command -v python3 >/dev/null; then
        python=python3.11 # The default is too old; such systems package 3.11 beside it.
    fi
    case $1:$2 in
    apt-get:python*) echo "$python $python-dev $python-venv" ;;
    apt-get:compiler) echo g++ ;;
    apt-get:libjpeg) echo libjpeg-dev ;;
    dnf:python*) echo "$python $python-devel" ;;
    dnf:compiler) echo gcc-c++ ;;
    dnf:libjpeg) echo libjpeg-turbo-devel ;;
    dnf:ffmpeg) echo ffmpeg-free ;;
    pacman:python* | brew:python*) echo python ;;
    pacman:compiler | brew:compiler) echo gcc ;;
    pacman:libjpeg) echo libjpeg-turbo ;;
    brew:libjpeg) echo jpeg-turbo ;;
    *:ffmpeg) echo ffmpeg ;;
    esac
}

# Prints the command that installs packages $3 with package manager $1, under the prefix $2.
install_command() {
    case $1 in
    apt-get) echo "$2apt-get update && $2env DEBIAN_FRONTEND=noninteractive" \
        "apt-get install -y --no-install-recommends $3" ;;
    dnf) echo "$2dnf install -y --setopt=strict=0 $3" ;; # Not every release has FFmpeg.
    pacman) echo "$2pacman -S --needed --noconfirm $3" ;;
    brew) echo "brew install $3" ;;
    esac
}

# Installs what is missing for the Python $1, if $2 is "yes" and no password is needed.
# Otherwise prints the command that does.
install_parts() {
    local manager part names="" packages="" sudo="" allowed=$2 command
    for manager in apt-get dnf pacman brew ""; do
        if command -v "$manager" >/dev/null; then break; fi
    done
    for part in $(missing_parts "$1"); do
        names="${names:+$names; }$(describe_part "$part")"
        packages="${packages:+$packages }$(packages_for "$manager" "$part" "$1")"
    done
    echo "This machine lacks: $names." >&2
    if [ -z "$manager" ]; then
        echo "Found none of apt-get, dnf, pacman and brew to install that with." >&2
        return
    fi

    if [ "$manager" != brew ] && [ "$(id -u)" != 0 ]; then
        sudo="sudo "
        if [ "$allowed" = yes ] && ! sudo -n true 2>/dev/null; then allowed=no; fi
    fi
    command=$(install_command "$manager" "$sudo" "$packages")
    if [ "$allowed" = yes ]; then
        echo "Installing: $packages" >&2
        if bash -c "$command" </dev/null; then return; fi
    fi
    printf 'To install that, run:\n\n    %s\n\n' "$command" >&2
}
