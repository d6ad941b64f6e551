#!/usr/bin/env bash
# run.sh BUILD PYTHON cpu|cuda|vulkan|sanitizers: runs tests on the programs that make has built. It
# carries on past a failure, and names each at the end.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

build=$1
pytest=("$2" -m pytest --quiet -ra)
# A file's tests share servers and models, so they stay in one process.
on_every_core=(--numprocesses auto --maxprocesses 4 --dist loadfile)
failures=$build/failures.log
: >"$failures"

# stage NAME COMMAND...
stage() {
    local TIMEFORMAT="== $1: %1R s (%1U s in programs, %1S s in the kernel)"
    echo "== $1"
    time env "${@:2}" || echo "FAILED: $1" >>"$failures"
}

# The sanitizers of gcc 12 cannot start under the address randomisation of recent kernels.
fixed_addresses=(setarch --addr-no-randomize)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()
# Without the first, a leak in a Criterion test still exits with 0. Without the second, gcc 14 moves
# locals to frames that are not aligned for AVX-512.
export ASAN_OPTIONS=abort_on_error=1:detect_stack_use_after_return=0
export PAGODA_TEST_BUILD=$build PAGODA_TEST_DEVICE=cpu

# start_units FOLDER FILTER [WRAPPER...]: runs the unit tests beside the stages that follow. One test
# at a time, since Criterion 2.4 leaks a time-out when a shorter one overtakes it.
start_units() {
    for folder in tests/unit/*/; do
        program=$1/test-$(basename "$folder")
        stage "$program" "${@:3}" "$program" --jobs 1 --filter "$2"
    done >"$build/unit.log" 2>&1 &
    # Ctrl-C does not reach a script's background jobs.
    trap 'kill $!; exit 130' INT
}

finish_units() {
    wait
    cat "$build/unit.log"
}

test_cpu() {
    start_units "$build" '*'
    stage "end to end" "${pytest[@]}" "${on_every_core[@]}" tests/e2e
    finish_units
}

test_gpu() {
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
}

# The sanitizers make a test up to twenty times slower. So this leaves out real models, and the longest
# unit tests, whose code shorter ones run too.
test_sanitized() {
    local longest='determinism/*|large/*|attention/large_batches|dummy/spreads_*'
    start_units "$build/asan" "!($longest)" "${fixed_addresses[@]}"
    stage "end to end, ASan and UBSan" PAGODA_TEST_BUILD="$build/asan" "${fixed_addresses[@]}" \
        "${pytest[@]}" "${on_every_core[@]}" \
        tests/e2e/test_{bad_models,busy_server,commands,http,hub,ledger,lifecycle,quotas}.py \
        tests/e2e/test_{chat,gguf,image_files,quantize,replies,requests,tenants,tiktoken}.py \
        tests/e2e/test_{added_tokens,budgets,first_release,model_variants,preparation}.py \
        tests/e2e/test_{other_servers_fields,safe_defaults,stalled_log,unread_replies}.py \
        tests/e2e/test_{messages,responses,response_store,syntaxes,training_fields,vllm_flags}.py \
        tests/e2e/test_{admin,catalog,chargeback,embeddings,hybrid_files,windowed_files}.py
    stage "end to end, TSan" PAGODA_TEST_BUILD="$build/tsan" "${fixed_addresses[@]}" \
        "${pytest[@]}" "${on_every_core[@]}" \
        tests/e2e/test_{budgets,busy_server,ledger,lifecycle,preparation,stalled_log,tenants}.py \
        tests/e2e/test_{admin,catalog,chargeback,embeddings,response_store}.py
    finish_units
}

# validated BITS VARIANT FILTER: the kernels' tests on lavapipe, whose subgroups have a thread for each 32 of
# its vectors' bits. The validation layer must stay silent.
validated() {
    local log=$build/vulkan-$1.log
    stage "test-kernels, Vulkan, subgroups of $(($1 / 32))" LP_NATIVE_VECTOR_WIDTH="$1" \
        PAGODA_TEST_VARIANT="$2" VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation VK_LAYER_VALIDATE_SYNC=1 \
        "$build/test-kernels" --jobs 1 --filter "$3" >"$log" 2>&1
    ! grep -q '^Validation' "$log" || echo "FAILED: validation, in $log" >>"$failures"
    cat "$log"
}

test_vulkan() {
    local folder=${XDG_CACHE_HOME:-$HOME/.cache}/pagoda/vulkan
    # The folder's other libraries must not take the place of the system's. The layer needs its own
    # libstdc++, though a program built with CUDA would load the system's first.
    mkdir -p "$build/vulkan-lib"
    ln -sf "$folder"/lib/{libvulkan.so.1,libVkLayer_khronos_validation.so,libstdc++.so.6} "$build/vulkan-lib"
    export LD_LIBRARY_PATH=$build/vulkan-lib VK_LAYER_PATH=$folder/share/vulkan/explicit_layer.d
    export VK_DRIVER_FILES=$folder/share/vulkan/icd.d PAGODA_TEST_DEVICE=vulkan LP_NUM_THREADS=1
    # Software is slow, so these are the quicker tests of each operation.
    local tests=(
        'projection/@(embed|residual)' 'quantized/@(logits|parts_*|inputs_*)' 'fp8/parts_*'
        'qkv/partial_*' 'attention/sinks_*' 'move/*' 'latent/with_*' 'convolution/*' linear/kda
        'experts/@(between_norms|in_a_latent)' 'encoder/@(clipping|norms)' 'text_encoder/attention_*'
        'pooling/*' 'sample/@(ties|masks|penalties|logits)_*' 'step/dropping_*' profile/convolution
    )
    local filter
    filter=$(IFS='|' && echo "${tests[*]}")
    validated 256 0 "@($filter)" &
    validated 512 1 "@($filter|vulkan/*)"
    wait
    local families='llama or lfm2_moe or qwen3_next or nemotron_h or deepseek_v3 or gemma4_text or gpt_oss'
    stage "end to end, Vulkan" "${pytest[@]}" --numprocesses 2 tests/e2e/test_registry.py \
        tests/vulkan -k "test_vulkan or (test_primitives_alone and ($families))"
}

case $3 in
    cpu)
        test_cpu
        echo "== no GPU is in use, so the CUDA backend was not tested"
        ;;
    cuda)
        test_cpu
        test_gpu
        ;;
    vulkan) test_vulkan ;;
    sanitizers) test_sanitized ;;
    *) echo "FAILED: expected cpu, cuda, vulkan or sanitizers, not $3" >>"$failures" ;;
esac

if [[ -s $failures ]]; then
    cat "$failures"
    exit 1
fi
echo "All tests passed."
