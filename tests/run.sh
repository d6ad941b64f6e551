#!/usr/bin/env bash
# run.sh BUILD PYTHON DEVICE: runs every test on the programs that `make test` has built. It carries
# on past a failure, and names each at the end.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

build=$1
pytest=("$2" -m pytest --quiet -ra)
device=$3
failures=()

# stage NAME COMMAND...
stage() {
    local started=$SECONDS
    echo "== $1"
    env "${@:2}" || failures+=("$1")
    echo "== $1: $((SECONDS - started)) s"
}

# The sanitizers of gcc 12 cannot start under the address randomisation of recent kernels.
fixed_addresses=(setarch --addr-no-randomize)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()
# Without this, a leak in a Criterion test still exits with 0.
export ASAN_OPTIONS=abort_on_error=1
export PAGODA_TEST_BUILD=$build PAGODA_TEST_DEVICE=cpu

for folder in tests/unit/*/; do
    name=test-$(basename "$folder")
    stage "$name, ASan and UBSan" "${fixed_addresses[@]}" "$build/asan/$name"
done
stage "end to end" "${pytest[@]}" tests/e2e
for sanitizer in asan tsan; do
    stage "a busy server, $sanitizer" PAGODA_TEST_BUILD="$build/$sanitizer" \
        "${fixed_addresses[@]}" "${pytest[@]}" tests/e2e/test_busy_server.py
done

if [[ $device == cuda ]]; then
    export PAGODA_TEST_DEVICE=cuda
    # One job at a time, since each opens the GPU.
    stage "test-kernels, GPU" "$build/test-kernels" --jobs 1
    stage "end to end, GPU" "${pytest[@]}" tests/e2e
    if command -v compute-sanitizer >/dev/null; then
        stage "test-kernels, compute-sanitizer" compute-sanitizer --error-exitcode 1 \
            --target-processes all "$build/test-kernels" --jobs 1
    else
        echo "== compute-sanitizer is not installed, so it was not run"
    fi
else
    echo "== no GPU is in use, so the CUDA backend was not tested"
fi

if ((${#failures[@]} > 0)); then
    printf 'FAILED: %s\n' "${failures[@]}"
    exit 1
fi
echo "All tests passed."
