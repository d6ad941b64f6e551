#include "config/settings.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "config/access_settings.h"
#include "config/adapters.h"
#include "config/base/memory.h"
#include "config/base/numbers.h"
#include "config/base/words.h"
#include "config/cores.h"
#include "config/devices.h"
#include "config/hub_settings.h"
#include "config/origins.h"
#include "config/vllm.h"

enum {
    DAY = 86400, // Seconds.
    MOST_THREADS = 1024,
    MOST_TOKENS = 1 << 24,
};

// The types of `pagoda quantize` are the engine's to know, so any other word is kept for it.
static Status parse_quantization(const Option *option, const char *text, void *field,
                                 Error *error) {
    Settings *settings = field;
    settings->quantization = PRECISION_AUTO;
    settings->weight_type = NULL;
    if (option_parse_enum(option, text, &settings->quantization, error) == STATUS_OK) {
        return STATUS_OK;
    }
    return option_parse_text(option, text, &settings->weight_type, error);
}

// As in image=4,video=0. NULL if it is not of that form.
static json_t *read_pairs(const char *text) {
    json_t *pairs = json_object();
    for (const char *end = text + strlen(text); text < end; text += strcspn(text, ",") + 1) {
        size_t name = strcspn(text, "=,");
        json_t *value =
            text[name] == '='
                ? json_loadb(text + name + 1, strcspn(text + name + 1, ","), JSON_DECODE_ANY, NULL)
                : NULL;
        if (json_object_setn_new(pairs, text, name, value) != 0) {
            json_decref(pairs);
            return NULL;
        }
    }
    return pairs;
}

// Besides a number, vLLM's spellings: image=4,video=0, {"image": 4} and {"image": {"count": 4}}.
static Status parse_image_count(const Option *option, const char *text, void *field, Error *error) {
    if (strpbrk(text, "{=") == NULL) {
        return option_parse_int32(option, text, field, error);
    }
    json_t *limits = strchr(text, '{') != NULL ? json_loads(text, 0, NULL) : read_pairs(text);
    const json_t *count = json_object_get(limits, "image");
    count = json_is_object(count) ? json_object_get(count, "count") : count;
    char *number = json_dumps(count, JSON_ENCODE_ANY);
    Status status = STATUS_OK;
    if (limits == NULL) {
        status = error_set(error, STATUS_INVALID, "must be as in {\"image\": 4}, not '%s'", text);
    } else if (number != NULL) {
        status = option_parse_int32(option, number, field, error);
    }
    free(number);
    json_decref(limits);
    return status;
}

static Status parse_log_format(const Option *option, const char *text, void *field, Error *error) {
    int json = 0;
    TRY(option_parse_enum(option, text, &json, error));
    *(bool *)field = json;
    return STATUS_OK;
}

// Either flag stands for the member of config.json that its context names.
static Status parse_rope(const Option *option, const char *text, void *field, Error *error) {
    json_t *value = json_loads(text, JSON_DECODE_ANY, NULL);
    if (json_object_set_new(*(json_t **)field, option->context, value) != 0) {
        return error_set(error, STATUS_INVALID, "must be JSON, not '%s'", text);
    }
    return STATUS_OK;
}

static Status parse_plugin(const Option *option, const char *text, void *field, Error *error) {
    *(bool *)field = true;
    return option_parse_text(option, text, &text, error);
}

// To vLLM, true means the saved token.
static Status parse_token(const Option *option, const char *text, void *field, Error *error) {
    bool is_switch = option_parse_bool(option, text, &(bool){false}, error) == STATUS_OK;
    return is_switch ? STATUS_OK : option_parse_text(option, text, field, error);
}

// clang-format off
static const OptionChoice load_formats[] = {
    {"auto", LOAD_FORMAT_AUTO}, {"safetensors", LOAD_FORMAT_AUTO}, {"gguf", LOAD_FORMAT_AUTO},
    {"dummy", LOAD_FORMAT_DUMMY}, {"hf", LOAD_FORMAT_AUTO}, {"mistral", LOAD_FORMAT_AUTO},
    {"fastsafetensors", LOAD_FORMAT_AUTO}, {"instanttensor", LOAD_FORMAT_AUTO},
    {"runai_streamer", LOAD_FORMAT_AUTO}, {"pt", OPTION_UNBUILT}, {"tensorizer", OPTION_UNBUILT},
    {"sharded_state", OPTION_UNBUILT}, {"bitsandbytes", OPTION_UNBUILT}, {0}};
static const OptionChoice runners[] = {
    {"auto", RUNNER_AUTO}, {"generate", RUNNER_GENERATE}, {"pooling", RUNNER_POOLING},
    {"draft", OPTION_UNBUILT}, {0}};
static const OptionChoice conversions[] = {
    {"auto", CONVERT_AUTO}, {"none", CONVERT_AUTO}, {"embed", CONVERT_EMBED},
    {"classify", CONVERT_CLASSIFY}, {"reward", OPTION_UNBUILT}, {0}};
static const OptionChoice tasks[] = {
    {"auto", CONVERT_AUTO}, {"generate", CONVERT_AUTO}, {"embed", CONVERT_EMBED},
    {"embedding", CONVERT_EMBED}, {"classify", CONVERT_CLASSIFY}, {"score", CONVERT_AUTO},
    {"reward", OPTION_UNBUILT}, {"transcription", OPTION_UNBUILT}, {0}};
static const OptionChoice dtypes[] = {
    {"auto", PRECISION_AUTO}, {"bfloat16", PRECISION_BFLOAT16}, {"float16", PRECISION_FLOAT16},
    {"half", PRECISION_FLOAT16}, {"float32", PRECISION_FLOAT32}, {"float", PRECISION_FLOAT32}, {0}};
static const OptionChoice kv_dtypes[] = {
    {"auto", PRECISION_AUTO}, {"bfloat16", PRECISION_BFLOAT16}, {"float16", PRECISION_FLOAT16},
    {"float32", PRECISION_FLOAT32}, {"fp8", PRECISION_FP8}, {"fp8_e4m3", PRECISION_FP8},
    {"fp8_e5m2", OPTION_UNBUILT}, {0}};
static const OptionChoice quantizations[] = {{"none", PRECISION_AUTO}, {"fp8", PRECISION_FP8}, {0}};
static const OptionChoice block_sizes[] = {
    {"16", 16}, {"32", 32}, {"64", 64}, {"128", 128}, {"256", 256}, {0}};
static const OptionChoice speculations[] = {
    {"none", SPECULATION_NONE}, {"ngram", SPECULATION_NGRAM},
    {"draft_model", SPECULATION_DRAFT_MODEL}, {"eagle3", SPECULATION_EAGLE3},
    {"mtp", SPECULATION_MTP}, {0}};
static const OptionChoice kernel_sets[] = {
    {"auto", KERNEL_SET_AUTO}, {"ampere", KERNEL_SET_AMPERE}, {"ada", KERNEL_SET_ADA}, {"plain", KERNEL_SET_PLAIN}, {0}};
static const OptionChoice log_levels[] = {
    {"debug", LOG_LEVEL_DEBUG}, {"info", LOG_LEVEL_INFO}, {"warning", LOG_LEVEL_WARNING},
    {"error", LOG_LEVEL_ERROR}, {"warn", LOG_LEVEL_WARNING}, {"critical", LOG_LEVEL_ERROR}, {0}};
static const OptionChoice log_formats[] = {{"text", false}, {"json", true}, {0}};
static const OptionChoice default_sources[] = {
    {"auto", true}, {"none", false}, {"vllm", false}, {0}};
static const OptionChoice auto_size[] = {{"auto", SETTINGS_AUTO_SIZE}, {0}};
static const OptionChoice automatic[] = {{"auto", 0}, {"-1", 0}, {0}};

#define FIELD(parser, field) .parse = (parser), .offset = offsetof(Settings, field)
#define LIST(field) FIELD(option_parse_first, field), .parse_more = option_parse_next
#define OBJECT(field) .placeholder = "JSON", FIELD(option_parse_object, field), .takes_json = true
#define FIELDS(parser) .parse = (parser) // It is given the whole of the settings.

static const Option options[] = {
    {"--config", .placeholder = "FILE", FIELD(option_parse_text, config),
     .help = "A file of settings, in JSON or YAML."},
    {"--model", .placeholder = "MODEL", FIELD(option_parse_text, model),
     .help = "The model, when it is not given as the argument."},
    {"--models", .placeholder = "FILE", FIELD(option_parse_text, models),
     .help = "The models file, to serve several. Changes apply within a second."},
    {"--revision", .placeholder = "REVISION", FIELD(option_parse_text, hub.revision),
     .initial = "main", .help = "The branch, tag or commit of a hub model."},
    {"--download-dir", .placeholder = "FOLDER", FIELD(option_parse_text, hub.cache),
     .otherwise = "the Hugging Face cache", .help = "Where models from the hub are kept."},
    {"--hf-token", .placeholder = "TOKEN", FIELD(parse_token, hub.token), .otherwise = "HF_TOKEN",
     .help = "For gated and private models. Other users of the machine can read a flag."},
    {"--hf-overrides", OBJECT(hf_overrides), .help = "Changes to the model's config.json."},
    {"--load-format", .placeholder = "FORMAT", FIELD(option_parse_enum, load_format),
     .initial = "auto", .choices = load_formats,
     .help = "dummy makes up the weights on the device, to time a model from its config.json."},
    {"--runner", .placeholder = "KIND", FIELD(option_parse_enum, runner), .initial = "auto",
     .choices = runners, .help = "Whether the model generates or pools."},
    {"--convert", .placeholder = "TASK", FIELD(option_parse_enum, convert), .initial = "auto",
     .choices = conversions, .help = "Serves the model for embeddings, or for classes and scores."},
    {"--task", .placeholder = "TASK", FIELD(option_parse_enum, convert), .choices = tasks},
    {"--pooler-config", "--override-pooler-config", OBJECT(pooler_config),
     .help = "Changes to a model's pooling, such as its pooling_type and use_activation."},
    {"--mmproj", .placeholder = "FILE", FIELD(option_parse_text, mmproj),
     .otherwise = "found beside the model", .help = "A GGUF model's picture encoder."},
    {"--language-model-only", FIELD(option_parse_bool, language_model_only),
     .help = "Leave out the picture encoder, and take no pictures."},
    {"--served-model-name", .placeholder = "NAME...", LIST(served_model_names),
     .otherwise = "the model as typed",
     .help = "What requests call the model. Replies and metrics have the first."},
    {"--chat-template", .placeholder = "FILE", FIELD(option_parse_text, chat_template),
     .otherwise = "the model's", .help = "A Jinja template for chats."},
    {"--default-chat-template-kwargs", OBJECT(template_variables),
     .help = "The template's variables, where a request does not set them."},
    {"--tool-call-parser", .placeholder = "NAME", FIELD(option_parse_text, tool_call_parser),
     .otherwise = "found from the template",
     .help = "As vLLM names it: hermes, qwen3_coder, gemma4, openai and others."},
    {"--reasoning-parser", .placeholder = "NAME", FIELD(option_parse_text, reasoning_parser),
     .otherwise = "found from the template",
     .help = "As vLLM names it: qwen3, gemma4, mistral and others; or none."},
    {"--generation-config", .placeholder = "SOURCE", FIELD(option_parse_enum, generation_config),
     .initial = "auto", .choices = default_sources,
     .help = "auto takes sampling defaults from the model; none (vllm) does not."},
    {"--override-generation-config", OBJECT(generation_overrides),
     .help = "Sampling defaults over those. Its max_new_tokens caps every reply."},
    {"--seed", .placeholder = "N", FIELD(option_parse_int64, seed), .otherwise = "none",
     .least = 0, .most = 0x1p53,
     .help = "Requests with no seed of their own take theirs from this, in turn."},
    {"--enable-lora", FIELD(option_parse_bool, enable_lora),
     .help = "Make room for LoRA adapters. Naming one does so too."},
    {"--lora-modules", .placeholder = "NAME=PATH...", FIELD(adapters_parse_first, adapters),
     .parse_more = adapters_parse_next, .takes_json = true,
     .help = "Adapters, each a folder or org/name. A request names one as its model."},
    {"--max-loras", .placeholder = "N", FIELD(option_parse_int32, max_loras), .otherwise = "32",
     .least = 1, .most = ADAPTERS_MAX, .help = "Adapters in one step."},
    {"--max-lora-rank", .placeholder = "N", FIELD(option_parse_int32, max_lora_rank),
     .otherwise = "16", .least = 1, .most = 512, .help = "The highest rank of an adapter."},
    {"--allow-runtime-lora-updating", FIELD(option_parse_bool, allow_lora_updating),
     .help = "With no tenants file, let any caller load and unload adapters."},

    {"--host", .placeholder = "ADDRESS", FIELD(option_parse_text, host), .initial = "127.0.0.1",
     .help = "Where to listen. Any address but loopback needs keys, or --no-auth."},
    {"--port", .placeholder = "N", FIELD(option_parse_int32, port), .initial = "8000",
     .least = 0, .most = 65535, .help = "The TCP port; 0 takes a free one."},
    {"--root-path", .placeholder = "PATH", FIELD(option_parse_text, root_path),
     .help = "Serve every route under this prefix too, for a proxy that leaves it on."},
    {"--api-key", .placeholder = "KEY", LIST(api_keys),
     .help = "One key or several, for a tenant named default."},
    {"--tenants", .placeholder = "FILE|URL", FIELD(option_parse_text, tenants),
     .help = "Keys, weights and limits, in a file or PostgreSQL. Changes apply within a second."},
    {"--usage-db", .placeholder = "FILE|URL", FIELD(option_parse_text, usage_db),
     .help = "The ledger: an SQLite file, or PostgreSQL, in which replicas share their limits too."},
    {"--state-dir", .placeholder = "FOLDER", FIELD(option_parse_text, state_dir),
     .otherwise = "beside the tenants file, else in XDG_STATE_HOME",
     .help = "For spending that has no ledger, and rows that wait for PostgreSQL."},
    {"--ssl-certfile", .placeholder = "FILE", FIELD(option_parse_text, ssl_certfile),
     .help = "Serve HTTPS with this PEM certificate chain."},
    {"--ssl-keyfile", .placeholder = "FILE", FIELD(option_parse_text, ssl_keyfile),
     .otherwise = "the certificate's file", .help = "Its private key, unencrypted."},
    {"--no-auth", FIELD(option_parse_bool, no_auth),
     .help = "Allow serving beyond loopback with no keys. Keys that are set still apply."},
    {"--allowed-origins", .placeholder = "LIST", FIELD(origins_parse, allowed_origins),
     .takes_json = true, .otherwise = "none",
     .help = "Origins whose pages may call the API, in JSON or with commas; * is any."},
    {"--shutdown-timeout", .placeholder = "SECONDS", FIELD(option_parse_double, shutdown_timeout),
     .initial = "30", .least = 0, .most = DAY,
     .help = "How long running requests get to finish after SIGTERM."},
    {"--step-timeout", .placeholder = "SECONDS", FIELD(option_parse_double, step_timeout),
     .initial = "300", .least = 1, .most = DAY,
     .help = "A step that takes longer fails /livez, and the requests in flight."},
    {"--sse-keep-alive-interval", .placeholder = "SECONDS",
     FIELD(option_parse_double, sse_keep_alive_interval), .initial = "0", .least = 0, .most = DAY,
     .help = "Send a comment on a stream that is silent this long, for proxies; 0 sends none."},
    {"--enable-force-include-usage", FIELD(option_parse_bool, force_include_usage),
     .help = "Put usage in every chunk of a stream, whatever stream_options says."},
    {"--return-tokens-as-token-ids", FIELD(option_parse_bool, return_tokens_as_token_ids),
     .help = "Make that field true where a request does not set it."},

    {"--max-queued-requests", "--max-num-queued-reqs", "N",
     FIELD(option_parse_int32, max_queued_requests), .initial = "4096", .least = 1, .most = 1000000,
     .help = "Requests that may wait their turn; more get 429."},
    {"--max-connections", .placeholder = "N", FIELD(option_parse_int32, limits.connections),
     .initial = "16384", .least = 1, .most = 1000000, .help = "Open connections; more get 503."},
    {"--max-body-bytes", .placeholder = "N", FIELD(option_parse_int32, limits.body_bytes),
     .initial = "16M", .least = 1, .most = 1 << 28, .help = "The size of a request's body."},
    {"--max-json-depth", .placeholder = "N", FIELD(option_parse_int32, limits.json.depth),
     .initial = "64", .least = 1, .most = 128, .help = "How deeply a body may be nested."},
    {"--max-json-values", .placeholder = "N", FIELD(option_parse_int32, limits.json.values),
     .initial = "2m", .least = 1, .most = 1 << 27, .help = "Values in a body."},
    {"--max-json-containers", .placeholder = "N", FIELD(option_parse_int32, limits.json.containers),
     .initial = "100k", .least = 1, .most = 1 << 24, .help = "Arrays and objects in a body."},
    {"--max-choices", .placeholder = "N", FIELD(option_parse_int32, limits.choices),
     .initial = "2048", .least = 1, .most = 1 << 16, .help = "A request's prompts times its n."},
    {"--max-n", .placeholder = "N", FIELD(option_parse_int32, limits.choices_a_prompt),
     .initial = "128", .least = 1, .most = 1 << 16, .help = "Choices for one prompt."},
    {"--max-stop-strings", .placeholder = "N", FIELD(option_parse_int32, limits.stop_strings),
     .initial = "64", .least = 0, .most = 1024, .help = "Strings in a request's stop."},
    {"--limit-mm-per-prompt", .placeholder = "N",
     FIELD(parse_image_count, limits.images), .takes_json = true, .initial = "16", .least = 0,
     .most = 1024, .help = "Pictures in a request."},
    {"--max-picture-pixels", .placeholder = "N", FIELD(option_parse_int32, limits.image_pixels),
     .initial = "64m", .least = 1, .most = 1 << 28,
     .help = "Of a request's pictures together, as they are sent."},
    {"--max-picture-memory", .placeholder = "N", FIELD(option_parse_int64, limits.image_bytes),
     .initial = "4G", .least = 1, .most = 0x1p40,
     .help = "For the decoded pictures of all requests in flight; more get 429."},
    {"--response-store-bytes", .placeholder = "N", FIELD(option_parse_int64, limits.stored_bytes),
     .initial = "256M", .least = 0, .most = 0x1p40,
     .help = "Memory for the conversations that previous_response_id continues. 0 keeps none."},
    {"--header-timeout", .placeholder = "SECONDS",
     FIELD(option_parse_double, limits.header_seconds), .initial = "100", .least = 1, .most = DAY,
     .help = "To send headers, from connecting or the last reply. Outlast any proxy's idle time."},
    {"--body-timeout", .placeholder = "SECONDS", FIELD(option_parse_double, limits.body_seconds),
     .initial = "120", .least = 1, .most = DAY, .help = "To send a body."},
    {"--queue-timeout", .placeholder = "SECONDS", FIELD(option_parse_double, limits.queue_seconds),
     .initial = "1800", .least = 1, .most = DAY, .help = "How long a request may get no token."},
    {"--send-timeout", .placeholder = "SECONDS", FIELD(option_parse_double, limits.unread_seconds),
     .initial = "60", .least = 1, .most = DAY,
     .help = "How long a client may read none of a reply that is waiting."},

    {"--device", .placeholder = "DEVICE", FIELDS(devices_parse), .initial = "auto",
     .help = "auto, cpu, cuda[:N] or vulkan[:N]. A list, as in cuda:0,cpu, splits the layers."},
    {"--layer-split", .placeholder = "LIST", FIELDS(devices_parse_split),
     .otherwise = "by free memory", .help = "How many layers each device takes, as in 20,12."},
    {"--dtype", .placeholder = "TYPE", FIELD(option_parse_enum, dtype), .initial = "auto",
     .choices = dtypes,
     .help = "auto, bfloat16, float16 (half) or float32 (float). The log says what is used."},
    {"--quantization", "-q", "METHOD", FIELDS(parse_quantization), .initial = "none",
     .choices = quantizations,
     .help = "fp8 rounds the layers' weights as they load. A model published in FP8 needs none. "
             "With --load-format dummy, also a type of pagoda quantize, such as Q4_K_M."},
    {"--threads", .placeholder = "N", FIELD(option_parse_int32, threads),
     .otherwise = "the cores this process may use", .least = 1, .most = MOST_THREADS,
     .help = "Threads of the CPU backend."},
    {"--max-model-len", .placeholder = "TOKENS", FIELD(option_parse_int32, max_model_len),
     .otherwise = "the model's, cut to the pool", .least = 2, .most = MOST_TOKENS,
     .choices = automatic, .help = "The longest prompt and output together."},
    {"--allow-long-max-model-len", FIELD(option_parse_bool, allow_long_max_model_len),
     .help = "Let that pass the model's own context, beyond which it may write nonsense."},
    {"--context-shift", FIELD(option_parse_bool, context_shift),
     .help = "At --max-model-len, forget old tokens and write on."},
    {"--keep", .placeholder = "TOKENS", FIELD(option_parse_int32, keep), .initial = "4",
     .least = SETTINGS_KEEP_PROMPT, .most = MOST_TOKENS,
     .help = "A shift spares the blocks that hold so many first tokens; -1 is the prompt."},
    {"--max-num-seqs", .placeholder = "N", FIELD(option_parse_int32, max_num_seqs),
     .otherwise = "tuned to the device", .least = 1, .most = 16384,
     .help = "Sequences in one step."},
    {"--max-num-batched-tokens", .placeholder = "N",
     FIELD(option_parse_int32, max_num_batched_tokens), .otherwise = "tuned to the device",
     .least = 1, .most = 1 << 20, .help = "Tokens in one step."},

    {"--gpu-memory-utilization", "--device-memory-utilization", "SHARE",
     FIELD(option_parse_double, gpu_memory_utilization), .initial = "0.9", .least = 0.001,
     .most = 1, .help = "The share of the GPU's memory to use."},
    {"--kv-cache-tokens", .placeholder = "TOKENS", FIELD(option_parse_int64, kv_cache_tokens),
     .otherwise = "from free memory", .least = 1, .most = 1 << 30,
     .help = "The size of the KV pool, rounded up to whole blocks."},
    {"--kv-cache-memory-bytes", "--kv-cache-memory", "N", FIELD(option_parse_int64, kv_cache_bytes),
     .otherwise = "from free memory", .least = 1, .most = 0x1p44,
     .help = "The most that the KV pool takes on a device, if --kv-cache-tokens is not given."},
    {"--kv-offloading-size", .placeholder = "GIB", FIELD(option_parse_double, kv_offloading_size),
     .initial = "0", .choices = auto_size, .most = 1 << 14,
     .help = "Host memory for the prefix cache. 0 is off; auto is a quarter on a CUDA GPU."},
    {"--kv-cache-dtype", .placeholder = "TYPE", FIELD(option_parse_enum, kv_cache_dtype),
     .initial = "auto", .choices = kv_dtypes,
     .help = "auto, bfloat16, float16, float32 or fp8 (fp8_e4m3)."},
    {"--block-size", .placeholder = "TOKENS", FIELD(option_parse_enum, block_size),
     .otherwise = "tuned to the device", .choices = block_sizes,
     .help = "Tokens in a KV block: 16, 32, 64, 128 or 256."},
    {"--enable-prefix-caching", FIELD(option_parse_bool, enable_prefix_caching), .initial = "on",
     .help = "Reuse the KV of earlier prompts; --no-enable-prefix-caching turns it off."},
    {"--state-snapshots", .placeholder = "N", FIELD(option_parse_int32, state_snapshots),
     .otherwise = "from free memory", .least = 1, .most = 1 << 16, .choices = automatic,
     .help = "Copies of a recurrent model's state that the prefix cache may keep."},
    {"--profile", .placeholder = "FILE", FIELD(option_parse_text, profile),
     .help = "Time each operation: write a trace for Perfetto, and print a table at exit."},
    {"--deterministic", FIELD(option_parse_bool, deterministic),
     .help = "Give a request the same bits in any batch. The CPU always does."},
    {"--kernel-set", .placeholder = "SET", FIELD(option_parse_enum, kernel_set), .initial = "auto",
     .choices = kernel_sets,
     .help = "The kernels of older cards, to test and time them: ampere or ada, or on Vulkan plain."},
    {"--disable-cascade-attn", FIELD(option_parse_bool, disable_cascade_attn),
     .help = "Have each sequence read a shared prefix for itself, to compare. It is slower."},
    {"--disable-fusion", FIELD(option_parse_bool, disable_fusion),
     .help = "Compose every operation of primitives, to test them. It is slower."},
    {"--spec-method", .placeholder = "METHOD", FIELDS(vllm_parse_method),
     .otherwise = "none", .choices = speculations,
     .help = "What drafts tokens for a step to check: ngram, draft_model, eagle3 or mtp."},
    {"--spec-model", .placeholder = "MODEL", FIELDS(vllm_parse_draft_model),
     .help = "The draft model or EAGLE-3 head. Its files tell which it is."},
    {"--spec-tokens", .placeholder = "N", FIELD(option_parse_int32, draft_tokens),
     .otherwise = "adapts", .least = 1, .most = SETTINGS_MAX_DRAFT_TOKENS,
     .help = "The tokens of each draft."},
    {"--speculative-config", "-sc", "JSON", FIELDS(vllm_parse_speculation), .takes_json = true,
     .choices = speculations,
     .help = "Those three, as method, model (with its revision) and num_speculative_tokens."},

    {"--log-level", .placeholder = "LEVEL", FIELD(option_parse_enum, log.level), .initial = "info",
     .choices = log_levels, .help = "debug, info, warning or error."},
    {"--log-format", .placeholder = "FORMAT", FIELD(parse_log_format, log.json), .initial = "text",
     .choices = log_formats, .help = "text or json. Prompts and keys are never logged."},
    {"--disable-log-requests", "--disable-uvicorn-access-log",
     FIELD(option_parse_bool, disable_log_requests),
     .help = "Log each request's line only at the level debug."},

    // vLLM's, and of no use elsewhere. The rest of its flags are in vllm_flags.c.
    {"--tokenizer", .placeholder = "MODEL", FIELD(option_parse_text, tokenizer)},
    {"--tokenizer-revision", .placeholder = "REVISION",
     FIELD(option_parse_text, tokenizer_revision)},
    {"--rope-scaling", .placeholder = "JSON", FIELD(parse_rope, rope_overrides), .takes_json = true,
     .context = "rope_scaling"},
    {"--rope-theta", .placeholder = "N", FIELD(parse_rope, rope_overrides), .context = "rope_theta"},
    {"--tool-parser-plugin", "--tool-call-parser-plugin", "FILE",
     FIELD(parse_plugin, has_parser_plugin)},
    {"--reasoning-parser-plugin", .placeholder = "FILE", FIELD(parse_plugin, has_parser_plugin)},
};
// clang-format on

const OptionTable settings_options = {options, COUNT_OF(options)};

// The rest are the server's.
static const char model_flags[] =
    "--model --revision --download-dir --hf-token --hf-overrides --load-format --mmproj "
    "--language-model-only --served-model-name --chat-template --default-chat-template-kwargs "
    "--tool-call-parser --reasoning-parser --generation-config --override-generation-config --seed "
    "--enable-lora --lora-modules --max-loras --max-lora-rank --runner --convert --task "
    "--pooler-config --enable-force-include-usage --return-tokens-as-token-ids --max-choices "
    "--max-n --max-stop-strings --limit-mm-per-prompt --max-picture-pixels --layer-split --dtype "
    "--quantization --max-model-len --allow-long-max-model-len --context-shift --keep "
    "--max-num-seqs --max-num-batched-tokens --kv-cache-dtype --enable-prefix-caching "
    "--state-snapshots --spec-method --spec-model --spec-tokens --speculative-config "
    "--tokenizer --tokenizer-revision "
    "--rope-scaling --rope-theta --tool-parser-plugin --reasoning-parser-plugin";

// Each json_t * that the settings own.
static const size_t held_objects[] = {
    offsetof(Settings, hf_overrides),         offsetof(Settings, rope_overrides),
    offsetof(Settings, generation_overrides), offsetof(Settings, pooler_config),
    offsetof(Settings, template_variables),   offsetof(Settings, adapters),
    offsetof(Settings, passed_over),
};

static json_t **held_object(Settings *settings, size_t index) {
    return (json_t **)((char *)settings + held_objects[index]);
}

static Status read_overrides(OptionTable table, char *const *arguments, char *const *environment,
                             Settings *settings, Error *error) {
    TRY(options_read_environment(table, environment, settings, error));
    return options_read_arguments(table, arguments, settings, &settings->model, error);
}

static Status read_sources(OptionTable table, char *const *arguments, char *const *environment,
                           Settings *settings, Error *error) {
    TRY(vllm_read_environment(environment, settings, error));
    // The overrides are read before the file to find it, and after it to win over it.
    TRY(read_overrides(table, arguments, environment, settings, error));
    const char *config = settings->config;
    if (config != NULL) {
        TRY(options_read_file(table, config, settings, &settings->strings, error));
        if (settings->config != config) {
            return error_set(error, STATUS_INVALID, "%s: config: cannot name another file", config);
        }
        TRY(read_overrides(table, arguments, environment, settings, error));
    }
    options_warn_of_variables(table, environment, &settings->log);
    return STATUS_OK;
}

static Status finish_model(Settings *settings, Error *error) {
    if (settings->model == NULL || *settings->model == '\0') {
        return error_set(
            error, STATUS_INVALID,
            "name a model: a folder, a GGUF file, or org/name on the Hugging Face hub");
    }
    TRY(vllm_finish(settings, error));
    json_object_update(settings->hf_overrides, settings->rope_overrides);
    if (settings->weight_type != NULL && settings->load_format != LOAD_FORMAT_DUMMY) {
        return error_set(error, STATUS_INVALID,
                         "--quantization: must be none or fp8, not '%s'. The types of pagoda "
                         "quantize need --load-format dummy; a quantised file needs no flag",
                         settings->weight_type);
    }
    if (settings->served_model_names[0] == NULL) {
        settings->served_model_names[0] = settings->model;
    }
    settings->enable_lora |= json_object_size(settings->adapters) > 0;
    return devices_check(settings, error);
}

// What the settings say of a model is the default of every entry, so they can name none.
static Status finish_defaults(const Settings *settings, Error *error) {
    const char *named = settings->model != NULL                    ? "a model"
                        : settings->served_model_names[0] != NULL  ? "--served-model-name"
                        : json_object_size(settings->adapters) > 0 ? "--lora-modules"
                                                                   : NULL;
    if (named != NULL) {
        return error_set(error, STATUS_INVALID, "with --models, %s belongs in an entry of %s",
                         named, settings->models);
    }
    vllm_log_passed_over(settings);
    return STATUS_OK;
}

Status settings_read(char *const *arguments, char *const *environment, Settings *settings,
                     Error *error) {
    *settings = (Settings){
        .threads = MIN(cores_available(), MOST_THREADS),
        .seed = SETTINGS_NO_SEED,
        .hf_overrides = json_object(),
        .rope_overrides = json_object(),
        .adapters = json_object(),
        .passed_over = json_object(),
    };
    options_set_defaults(settings_options, settings);
    OptionTable table = vllm_extend_options(settings_options, settings);
    Status status = read_sources(table, arguments, environment, settings, error);
    free((Option *)table.items);
    TRY(status);
    TRY(settings->models == NULL ? finish_model(settings, error)
                                 : finish_defaults(settings, error));
    TRY(access_settings_read(settings, environment, error));
    hub_settings_read(&settings->hub, environment, &settings->strings);
    return STATUS_OK;
}

Settings settings_copy(const Settings *settings) {
    Settings copy = *settings;
    copy.strings = (TextPool){0};
    for (size_t i = 0; i < COUNT_OF(held_objects); i++) {
        *held_object(&copy, i) = json_deep_copy(*held_object(&copy, i));
    }
    return copy;
}

static Status refuse_in_entry(const Option *option, const char *text, void *field, Error *error) {
    (void)text, (void)field;
    return error_set(error, STATUS_INVALID, "it holds for all models, so give %s to the server",
                     option->flag);
}

// It is in the table so that a misspelling of it gets a hint. Any other spelling would be lost.
static Status refuse_spelling(const Option *option, const char *text, void *field, Error *error) {
    (void)text, (void)field;
    return error_set(error, STATUS_INVALID, "must be spelt '%s'", option->flag + 2);
}

Status settings_read_entry(const Settings *server, json_t *object, const char *const *own_keys,
                           Settings *settings, Error *error) {
    *settings = settings_copy(server);
    json_object_clear(settings->passed_over);
    AUTO_FREE ARRAY_OF(Option) own = {0};
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        Option option = options[i];
        option.parse =
            words_have(model_flags, slice_of(option.flag)) ? option.parse : refuse_in_entry;
        ARRAY_APPEND(&own, option);
    }
    json_auto_t *members = json_copy(object);
    for (; *own_keys != NULL; own_keys++) {
        json_object_del(members, *own_keys + 2);
        ARRAY_APPEND(&own, (Option){*own_keys, .placeholder = "VALUE", .parse = refuse_spelling,
                                    .takes_json = true});
    }
    OptionTable table = vllm_extend_options((OptionTable){own.items, own.count}, settings);
    Status status = options_read_object(table, members, settings, &settings->strings, error);
    free((Option *)table.items);
    return status == STATUS_OK ? finish_model(settings, error) : status;
}

bool settings_have_keys(const Settings *settings) {
    return settings->api_keys[0] != NULL || settings->tenants != NULL;
}

Status settings_check_serving(const Settings *settings, Error *error) {
    if (!settings_have_keys(settings) && settings->failed_keys != NULL) {
        return error_set(error, STATUS_INVALID,
                         "%s, so the server would have no keys: set --api-key or --tenants, or "
                         "unset the variable",
                         settings->failed_keys);
    }
    if (settings->ssl_certfile == NULL && settings->failed_tls != NULL) {
        return error_set(error, STATUS_INVALID,
                         "%s, so the server would have no TLS: set --ssl-certfile, or unset the "
                         "variable",
                         settings->failed_tls);
    }
    if (settings->ssl_keyfile != NULL && settings->ssl_certfile == NULL) {
        return error_set(error, STATUS_INVALID, "--ssl-keyfile needs --ssl-certfile");
    }
    if (!settings_have_keys(settings) && !settings->no_auth &&
        !origins_is_loopback(settings->host)) {
        return error_set(error, STATUS_INVALID,
                         "--host %s would let anyone who can reach it use the model: set "
                         "--api-key or --tenants, or pass --no-auth",
                         settings->host);
    }
    return STATUS_OK;
}

void settings_free(Settings *settings) {
    for (size_t i = 0; i < COUNT_OF(held_objects); i++) {
        json_decref(*held_object(settings, i));
    }
    text_pool_free(&settings->strings);
    *settings = (Settings){0};
}
