#!/usr/bin/env bash
# Prints the folder of the CUDA 13 toolkit to build with, or nothing if there is none.
#
#     find-cuda.sh auto     the one on PATH, in /usr/local/cuda or from PyPI, in that order
#     find-cuda.sh pypi     only the one that set-up takes from PyPI
#     find-cuda.sh 0        none
set -euo pipefail

from_pypi=${XDG_CACHE_HOME:-$HOME/.cache}/pagoda/cuda/nvidia/cu13/bin/nvcc
case $1 in
    auto) compilers=("$(command -v nvcc || true)" /usr/local/cuda/bin/nvcc "$from_pypi") ;;
    pypi) compilers=("$from_pypi") ;;
    *) compilers=() ;;
esac

for nvcc in "${compilers[@]}"; do
    if [[ -x $nvcc && $("$nvcc" --version) == *"release 13."* ]]; then
        dirname "$(dirname "$(realpath "$nvcc")")"
        break
    fi
done
