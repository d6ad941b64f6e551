#!/usr/bin/env bash
# bundle.sh FOLDER PROGRAM...: copies the programs into FOLDER, with the libraries that they need in
# FOLDER/lib, and packs FOLDER.tar.gz. The other machine brings its own C and C++ runtimes, which
# must be no older than this one's, and its own NVIDIA driver and cuBLASLt.
set -euo pipefail

folder=$1
shift
rm -rf "$folder"
mkdir -p "$folder/lib"
for program in "$@"; do
    strip --strip-debug "$program" -o "$folder/$(basename "$program")"
done
ldd "$@" | awk '$2 == "=>" { print $3 }' | sort -u |
    grep -Ev '/lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so' |
    xargs cp --dereference --target-directory "$folder/lib"
tar -czf "$folder.tar.gz" -C "$(dirname "$folder")" "$(basename "$folder")"
du -h "$folder.tar.gz"
