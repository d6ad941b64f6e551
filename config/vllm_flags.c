#include "config/vllm_flags.h"

// clang-format off
const VllmFlags vllm_flags[] = {
    {false, "Pagoda always does so",
     "--enable-auto-tool-choice --enable-prompt-tokens-details --enable-server-load-tracking "
     "--enable-tokenizer-info-endpoint --enable-request-id-headers"},
    {false, "Pagoda reads a model's own files in one way, and runs no code of theirs",
     "--trust-remote-code --code-revision= --tokenizer-mode= --config-format= --model-impl= "
     "--allow-deprecated-quantization --chat-template-content-format= --interleave-mm-strings "
     "--cohere-format= --safetensors-load-strategy= --safetensors-prefetch-num-threads= "
     "--safetensors-prefetch-block-size= --shuffle-safetensors-files "
     "--model-loader-extra-config= --model-share-config= --ignore-patterns=... "
     "--use-tqdm-on-load --release-weight-page-cache --pt-load-map-location= "
     "--max-parallel-loading-workers="},
    {false, "Pagoda chooses its own kernels",
     "--enforce-eager --compilation-config= -cc= --optimization-level= -O= -O0 -O1 -O2 -O3 "
     "--performance-mode= --cudagraph-capture-sizes=... --cuda-graph-sizes=... "
     "--max-cudagraph-capture-size= --max-seq-len-to-capture= --kernel-config= --ir-op-priority= "
     "--additional-config= --enable-flashinfer-autotune --monokernel --attention-backend= "
     "--attention-config= -ac= --override-attention-dtype= --moe-backend= "
     "--linear-backend= --sparse-indexer-topk-backend= --gdn-prefill-backend= "
     "--kda-prefill-backend= --kda-decode-backend= --mamba-backend= --mamba-prefill-backend= "
     "--mamba-ssu-algorithm= --use-replayssm --replayssm-buffer-len= --engram-config= "
     "--use-fp64-gumbel --guided-decoding-backend= --guided-decoding-disable-fallback "
     "--enable-flash-late-interaction"},
    {false, "Pagoda plans its own steps",
     "--async-scheduling --async-scheduling-depth= --enable-chunked-prefill "
     "--disable-chunked-mm-input --scheduling-policy= --scheduler-cls= "
     "--scheduler-reserve-full-isl --scheduler-delay-factor= --preemption-mode= --watermark= "
     "--max-num-scheduled-tokens= --max-num-active-seqs= --max-num-queued-tokens= "
     "--max-num-partial-prefills= --max-long-partial-prefills= --long-prefill-token-threshold= "
     "--long-prefill-token-threshold-adaptive --prefill-schedule-interval= --enable-prefill-hold "
     "--prefill-hold-ttft-weight= --prefill-hold-max-wait= --cache-aware-admission-window= "
     "--cache-aware-admission-threshold= --num-scheduler-steps= --multi-step-stream-outputs "
     "--num-lookahead-slots= --stream-interval= --disable-async-output-proc"},
    {false, "Pagoda lays out its own memory",
     "--swap-space= --num-gpu-blocks-override= --enable-extensible-kv-cache "
     "--use-v2-block-manager --disable-hybrid-kv-cache-manager --disable-sliding-window "
     "--kv-sharing-fast-prefill --swa-bounded-replay --calculate-kv-scales "
     "--prefix-caching-hash-algo= --prefix-cache-retention-interval= --prefix-match-unit= "
     "--mamba-cache-mode= --mamba-block-size= --mamba-cache-dtype= --mamba-ssm-cache-dtype= "
     "--enable-mamba-shared-prefix-checkpoint --enable-mamba-cache-stochastic-rounding "
     "--mamba-cache-philox-rounds= --enable-cumem-allocator "
     "--kv-offloading-backend= --max-num-inflight-kv-loads= --max-async-kv-loads-per-step="},
    {false, "to keep some layers in the host's memory, list cpu in --device",
     "--cpu-offload-gb= --cpu-offload-params=... --offload-backend= --offload-group-size= "
     "--offload-num-in-group= --offload-prefetch-step= --offload-params=..."},
    {false, "Pagoda prepares pictures in its own way, and takes no video",
     "--mm-processor-cache-gb= --mm-processor-cache-type= --disable-mm-preprocessor-cache "
     "--mm-processor-device= --mm-device-do-normalize --mm-hasher-algorithm= "
     "--mm-shm-cache-max-object-size-mb= --mm-shm-cache-buffer-name= --mm-tensor-ipc= "
     "--mm-ipc-gpu-memory-gb= --mm-encoder-tp-mode= --enable-multimodal-encoder-data-parallel "
     "--mm-encoder-attn-backend= --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path= "
     "--mm-encoder-fp8-scale-save-path= --mm-encoder-fp8-scale-save-margin= "
     "--mm-encoder-fp8-scale-save-every-wrap --skip-mm-profiling --encoder-cache-size= "
     "--ec-manager-config= --video-pruning-rate= --video-pruning-method="},
    {false, "Pagoda is one process",
     "--api-server-count= -asc= --renderer-num-workers= --disable-frontend-multiprocessing "
     "--distributed-executor-backend= --distributed-timeout-seconds= "
     "--cpu-distributed-timeout-seconds= --master-addr= --master-port= --ray-workers-use-nsight "
     "--numa-bind --numa-bind-nodes=... --numa-bind-cpus=... --enable-shm-tensor-arena "
     "--disable-custom-all-reduce --enable-batch-sharded-sampling --enable-hc-sp "
     "--pp-microbatch-min-tokens= --dcp-comm-backend= --dcp-q-replicate "
     "--dcp-kv-cache-interleave-size= --cp-kv-cache-interleave-size= --data-parallel-size-local= "
     "-dpl= --data-parallel-address= -dpa= --data-parallel-rpc-port= -dpp= "
     "--data-parallel-backend= -dpb= --data-parallel-hybrid-lb -dph --data-parallel-external-lb "
     "-dpe --data-parallel-multi-port-external-lb -dpm --data-parallel-supervisor-port= "
     "--data-parallel-coordinator-startup-timeout-seconds= --dp-supervisor-probe-interval-s= "
     "--dp-supervisor-probe-timeout-s= --dp-supervisor-probe-failure-threshold= "
     "--dp-sync-interval= --disable-nccl-for-dp-synchronization --enable-expert-parallel -ep "
     "--enable-ep-weight-filter --expert-placement-strategy= --enable-elastic-ep "
     "--elastic-ep-max-dp-size= --enable-eplb --eplb-config= --eplb-window-size= "
     "--eplb-step-interval= --eplb-log-balancedness --num-redundant-experts= --all2all-backend= "
     "--all2all-timeout-seconds= --enable-dbo --dbo-schedule= --dbo-decode-token-threshold= "
     "--dbo-prefill-token-threshold= --ubatch-size= --enable-fault-tolerance "
     "--fault-tolerance-config= --watchdog-config= --headless-client-handshake-address= "
     "--endpoint-plugin-stop-timeout= --fail-on-environ-validation"},
    {false, "Pagoda has its own log and metrics",
     "--enable-log-requests --enable-log-outputs --enable-log-deltas --max-log-len= "
     "--log-error-stack --logging-config= --log-config-file= --uvicorn-log-level= "
     "--disable-access-log-for-endpoints= --disable-log-stats --aggregate-engine-logging "
     "--enable-logging-iteration-details --jit-monitor-mode= --jit-monitor-verbose "
     "--show-hidden-metrics-for-version= --custom-histogram-buckets= --kv-cache-metrics "
     "--kv-cache-metrics-sample= --cudagraph-metrics --enable-mfu-metrics "
     "--otlp-traces-endpoint= --collect-detailed-traces=... --enable-layerwise-nvtx-tracing "
     "--profiler-config= --kv-events-config= --ec-events-config="},
    {false, "Pagoda has its own limits on requests",
     "--max-logprobs= --max-tokenize-tokens= --h11-max-incomplete-event-size= "
     "--h11-max-header-count="},
    {false, "Pagoda lacks the feature, and refuses any request that needs it",
     "--allowed-local-media-path= --allowed-media-domains=... --enable-prompt-embeds "
     "--enable-mm-embeds --enable-prompt-token-ids --trust-request-chat-template "
     "--trust-request-mm-kwargs --logits-processor-pattern= --enable-scale-out "
     "--enable-sleep-mode --sleep-mode-backend= --sleep-mode-offload-cudagraph "
     "--sleep-preserve-parameter-names=... --enable-nccl-comm-suspend --weight-transfer-config= "
     "--disable-fastapi-docs --enable-offline-docs --cohere-is-reasoning-model"},
    {false, "Pagoda keeps and applies adapters in its own way",
     "--max-expert-lora-rank= --max-cpu-loras= "
     "--max-lora-cls-labels= --lora-dtype= --lora-split-k-reduction= "
     "--lora-extra-vocab-size= --fully-sharded-loras --specialize-active-lora --enable-lora-bias "
     "--enable-lora-embedding-modules --enable-mixed-moe-lora-format --enable-moe-shared-loras"},
    {false, "it tunes a feature that is off",
     "--ssl-ca-certs= --fingerprint-value="},
    {true,
     "parallel ranks are not in this version of Pagoda; a list in --device splits a model by layers",
     "--tensor-parallel-size=1 --tensor-parallel=1 -tp=1 --pipeline-parallel-size=1 -pp=1 "
     "--data-parallel-size=1 -dp=1 --data-parallel-rank=0 -dpn=0 --data-parallel-start-rank=0 "
     "-dpr=0 --decode-context-parallel-size=1 -dcp=1 --prefill-context-parallel-size=1 -pcp=1 "
     "--nnodes=1 -n=1 --node-rank=0 -r=0 --headless"},
    {true, "name the cards in --device, as in cuda:1",
     "--device-ids=0"},
    {true, "an adapter applies only to a language model, and when a request names it",
     "--default-mm-loras= --enable-tower-connector-lora --lora-target-modules="},
    {true, "Pagoda generates only text, a token at a time",
     "--omni --diffusion-config= -dc="},
    {true, "a Pagoda server does all of a request's work itself",
     "--kv-transfer-config= --ec-transfer-config= --mm-encoder-only --mm-tensor-refs-config= "
     "--tokens-only --skip-tokenizer-init --checkpoint-prepare-on-startup"},
    {true, "Pagoda runs no Python",
     "--logits-processors= --middleware= --io-processor-plugin= --worker-cls=auto "
     "--worker-extension-cls= --model-class-overrides= --tool-server="},
    {true, "Pagoda reads it from the model's own files",
     "--hf-config-path= --mm-processor-kwargs= --media-io-kwargs=video|audio "
     "--quantization-config="},
    {true, "it would change replies in a way that Pagoda lacks",
     "--logprobs-mode=raw_logprobs --masked-token-ids= --watermark-config=false "
     "--kv-cache-dtype-skip-layers= --response-role=assistant --return-sampling-mask "
     "--enable-return-routed-experts --aux-output-config=false --enable-trace-replay "
     "--enable-per-request-metrics --per-request-spec-decode-metrics=none "
     "--fingerprint-mode=full|hash|none --exclude-tools-when-tool-choice-none "
     "--tool-strict-level=auto --reasoning-effort-map= --anthropic-disabled-thinking-effort=auto "
     "--reasoning-config=reasoning_parser "
     "--structured-outputs-config=backend|reasoning_parser|false "
     "--guided-decoding-disable-any-whitespace --guided-decoding-disable-additional-properties"},
    {true, "it would change who may call in a way that Pagoda lacks; a proxy in front can do it",
     "--ssl-cert-reqs=0 --ssl-ciphers= --enable-ssl-refresh --uds= --grpc --grpc-port= "
     "--allow-credentials --allowed-methods=* --allowed-headers=*"},
    {0},
};

const char vllm_parsers[] =
    "apertus beam cohere_command3 cohere_command4 deepseek_r1 deepseek_v3 deepseek_v31 "
    "deepseek_v32 deepseek_v4 deepseek_v41 dots ergo ernie45 functiongemma gemma4 gigachat3 "
    "glm45 glm47 granite granite-20b-fc granite4 granite_thinking_parser granite_toolcall_parser "
    "hermes hf holo2 hunyuan_a13b hy_v3 hy_v4 inkling internlm k2_horizon kimi_k2 kimi_k3 lfm2 "
    "ling3 llama3_json llama4_json llama4_pythonic longcat mimo minicpm5 minicpmv minimax_m2 "
    "minimax_m2_append_think minimax_m3 mistral muse muse_glimmer musespark nemotron_v3 olmo3 "
    "openai openai_gptoss phi4_mini_json plamo3 poolside_v1 pythonic qwen3 qwen3_coder "
    "qwen3_json qwen3_xml qwen4 ripple seed_oss step3 step3p5 step5 xlam zaya zaya_xml";

const char vllm_draft_methods[] =
    "eagle medusa mlp_speculator suffix dflash dfly dspark single_forward "
    "double_forward";

const char vllm_stored_quantizations[] =
    "awq auto_awq awq_marlin gptq auto_gptq gptq_marlin marlin moe_wna16 compressed-tensors "
    "fbgemm_fp8 w4afp8 modelopt modelopt_fp4 modelopt_mxfp8 modelopt_int8 modelopt_mixed mxfp4 "
    "gpt_oss_mxfp4 deepseek_v4_fp8 quark inc gguf";
// clang-format on
