#!/bin/sh
# Installs NationalChip's compiler, gxnpuc, in an environment of its own (about 1.2 GB).
# Usage: install_gx_toolchain.sh [FOLDER]. qforge looks in the default folder by itself.
set -eu

cache="${QFORGE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/qforge}"
folder="${1:-$cache/gx-toolchain}"
# Pinned: other releases hold binaries for other Pythons, and TensorFlow 1.15 needs the old two.
packages="npu-compiler==1.6.7.post0 tensorflow-cpu==1.15.0 protobuf==3.20.3 numpy==1.18.5"
stamp="$folder/qforge-packages.txt"

if [ "$(cat "$stamp" 2>/dev/null)" != "$packages" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is needed, to fetch the Python 3.7 that gxnpuc runs on." >&2
        exit 1
    fi
    if [ ! -d "$folder/conda-meta" ]; then
        if [ -n "$(ls -A "$folder" 2>/dev/null)" ]; then
            echo "$folder is not empty. Name a new folder." >&2
            exit 1
        fi
        micromamba create --yes --quiet --prefix "$folder" \
            --override-channels --channel conda-forge python=3.7 pip
    fi
    # shellcheck disable=SC2086  # One word for each package.
    "$folder/bin/python" -I -m pip install --quiet --no-compile $packages
    echo "$packages" >"$stamp"
fi
echo "gxnpuc is at $folder/bin/gxnpuc"
