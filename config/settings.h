// Everything that an operator can set. A flag wins over the environment, which wins over the file
// named by --config. Strings are NULL when not given.
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "config/base/log.h"
#include "config/base/status.h"
#include "config/options.h"

enum {
    SETTINGS_MAX_DEVICES = 8,
    SETTINGS_KEEP_PROMPT = -1, // As `keep`.
    SETTINGS_NO_SEED = -1,
    SETTINGS_AUTO_SIZE = -1, // As `kv_offloading_size`.
};

typedef enum {
    DEVICE_AUTO,
    DEVICE_CPU,
    DEVICE_CUDA,
    DEVICE_VULKAN,
} DeviceKind;

typedef struct {
    DeviceKind kind;
    int32_t index; // N of cuda:N or vulkan:N.
} DeviceChoice;

typedef enum {
    PRECISION_AUTO,
    PRECISION_FLOAT32,
    PRECISION_FLOAT16,
    PRECISION_BFLOAT16,
    PRECISION_FP8,
} Precision;

typedef enum {
    LOAD_FORMAT_AUTO,
    LOAD_FORMAT_DUMMY, // Random weights.
} LoadFormat;

typedef enum {
    RUNNER_AUTO,
    RUNNER_GENERATE,
    RUNNER_POOLING,
} RunnerKind;

typedef enum {
    CONVERT_AUTO,
    CONVERT_EMBED,
    CONVERT_CLASSIFY,
} ConvertKind;

enum {
    SETTINGS_MAX_DRAFT_TOKENS = 15,
};

typedef enum {
    SPECULATION_NONE,
    SPECULATION_NGRAM,
    SPECULATION_DRAFT_MODEL,
    SPECULATION_EAGLE3,
    SPECULATION_MTP,
} Speculation;

typedef enum {
    KERNEL_SET_AUTO,
    KERNEL_SET_AMPERE, // On a GPU, none of Hopper's own, and no products in FP8.
    KERNEL_SET_ADA,    // Those, and products in FP8.
    KERNEL_SET_PLAIN,  // On Vulkan, no cooperative matrices.
} KernelSet;

// The Hugging Face variables.
typedef struct {
    const char *cache;        // The folder that holds models--org--name.
    const char *endpoint;     // With no final slash.
    const char *token;        // HF_TOKEN, or the token saved under HF_HOME.
    const char *certificates; // SSL_CERT_FILE.
    const char *revision;
    bool offline;
} HubSettings;

typedef struct {
    int32_t depth;
    int32_t values;
    int32_t containers; // Arrays and objects, which cost far more memory than numbers.
} JsonLimits;

// What a client may ask of the server. Those that cannot be set are in server/base/limits.h.
typedef struct {
    int32_t connections; // Fewer where the limit on open files cannot be raised.
    int32_t body_bytes;
    JsonLimits json;
    int32_t choices; // Of a reply: its prompts times `n`.
    int32_t choices_a_prompt;
    int32_t stop_strings;
    int32_t images;       // Of a request.
    int32_t image_pixels; // Of them all, before they are resized.
    int64_t image_bytes;  // Of all requests, once they are decoded.
    int64_t stored_bytes; // Of the responses that can be continued.
    double header_seconds;
    double body_seconds;
    double queue_seconds;
    double unread_seconds;
} ClientLimits;

typedef struct {
    const char *models;              // The path of the models file.
    const char *model;               // NULL only in the settings of a server that has that file.
    OptionValues served_model_names; // At least one: `model` unless given.
    const char *chat_template;       // A path.
    const char *mmproj;              // A path.
    const char *tool_call_parser;
    const char *reasoning_parser;
    bool has_parser_plugin;         // Of vLLM's, which may define either name.
    const char *tokenizer;          // It can only repeat `model`.
    const char *tokenizer_revision; // It can only repeat the model's.
    bool language_model_only;
    RunnerKind runner;
    ConvertKind convert;
    int generation_config; // Whether the model's file gives the sampling defaults.
    // Each is an object, or NULL.
    json_t *hf_overrides;
    json_t *rope_overrides; // They end up among `hf_overrides`.
    json_t *generation_overrides;
    json_t *pooler_config;
    json_t *template_variables;
    int64_t seed; // For requests that have none, or SETTINGS_NO_SEED.
    HubSettings hub;

    bool enable_lora;
    json_t *adapters; // As adapters.h has them. If there is any, LoRA is enabled.
    // For these two, 0 leaves the choice to the engine.
    int32_t max_loras;
    int32_t max_lora_rank;
    bool allow_lora_updating;

    DeviceChoice devices[SETTINGS_MAX_DEVICES]; // DEVICE_AUTO is never one of several.
    int32_t device_count;                       // At least 1.
    int32_t layer_split[SETTINGS_MAX_DEVICES];  // Each at least 1.
    int32_t layer_split_count;                  // `device_count`, or 0 if it was not given.
    LoadFormat load_format;
    // Of dummy weights: as typed, and meant as a type of `pagoda quantize`.
    const char *weight_type;
    Precision dtype;
    Precision kv_cache_dtype;
    Precision quantization; // What the weights are rounded to as they load.
    int32_t threads;
    double gpu_memory_utilization;
    bool enable_prefix_caching;
    bool deterministic;
    KernelSet kernel_set;
    bool disable_cascade_attn;
    bool disable_fusion;
    const char *profile; // A path.
    Speculation speculation;
    bool names_speculation;  // Or else a `draft_model` decides it.
    const char *draft_model; // Or an EAGLE-3 head. It is named as `model` is.
    const char *draft_revision;
    int32_t draft_tokens; // 0 lets the depth adapt.
    bool context_shift;
    int32_t keep;
    bool allow_long_max_model_len;

    // For these, 0 leaves the choice to the engine.
    int32_t max_model_len;
    int32_t max_num_seqs;
    int32_t max_num_batched_tokens;
    int32_t block_size; // A power of two, from 16 to 256.
    int64_t kv_cache_tokens;
    int64_t kv_cache_bytes;
    double kv_offloading_size; // In GiB.
    int32_t state_snapshots;

    const char *host;
    int32_t port;
    const char *root_path;
    OptionValues api_keys;
    bool no_auth;
    const char *tenants;      // A path.
    const char *usage_db;     // A path.
    const char *state_dir;    // A path.
    const char *ssl_certfile; // A path.
    const char *ssl_keyfile;  // A path.
    // What is wrong with a variable that was meant to turn on keys, or TLS, and does not.
    const char *failed_keys;
    const char *failed_tls;
    int32_t max_queued_requests;
    ClientLimits limits;
    const char *allowed_origins; // As origins.h reads them.
    double shutdown_timeout;
    double step_timeout;
    double sse_keep_alive_interval; // 0 sends none.
    bool force_include_usage;
    bool return_tokens_as_token_ids;

    Log log;
    bool disable_log_requests;

    const char *config;  // The path that --config names.
    json_t *passed_over; // Why each of vLLM's flags and variables that was given has no effect.
    TextPool strings;
} Settings;

// Drives the parsing, --help and the table in docs/reference/cli.md.
extern const OptionTable settings_options;

// Both lists end with NULL, and must outlive the settings. Call settings_free even if it fails.
Status settings_read(char *const *arguments, char *const *environment, Settings *settings,
                     Error *error);
// Those of one entry of the models file: the server's, and over them the members of `object`, less
// the caller's `own_keys`, which are spelt as flags and end with NULL. `server` must outlive them.
// Call settings_free even if it fails.
Status settings_read_entry(const Settings *server, json_t *object, const char *const *own_keys,
                           Settings *settings, Error *error);
// It shares the strings of `settings`, which must outlive it.
Settings settings_copy(const Settings *settings);
// Refuses settings that would be a mistake to listen with.
Status settings_check_serving(const Settings *settings, Error *error);
bool settings_have_keys(const Settings *settings);
void settings_free(Settings *settings);
