#include <criterion/criterion.h>
#include <criterion/redirect.h>

#include "config/base/file.h"
#include "config/base/memory.h"
#include "config/cores.h"
#include "tests/unit/config/settings_reading.h"

TestSuite(settings, .timeout = 60, .fini = clean_up);

Test(settings, defaults) {
    read_settings(LIST("org/name"), NOTHING);
    cr_expect_str_eq(settings.served_model_names[0], "org/name");
    cr_expect_str_eq(settings.host, "127.0.0.1");
    cr_expect_str_eq(settings.hub.revision, "main");
    cr_expect_eq(settings.port, 8000);
    cr_expect_eq(settings.threads, cores_available());
    cr_expect_eq(settings.gpu_memory_utilization, 0.9);
    cr_expect_eq(settings.log.level, LOG_LEVEL_INFO);
    cr_expect(settings.enable_prefix_caching);
    cr_expect_eq(settings.limits.image_bytes, INT64_C(4) << 30);
    cr_expect_null(settings.api_keys[0]);
    cr_expect(settings.device_count == 1 && settings.devices[0].kind == DEVICE_AUTO);
}

Test(settings, layers_are_split_over_a_list_of_devices) {
    read_settings(LIST("m", "--device", "CUDA:1,cuda , cpu", "--layer-split", "20 ,9,3"),
                  LIST("PAGODA_DEVICE=cpu,cpu,cpu,cpu"));
    const DeviceChoice devices[] = {{DEVICE_CUDA, 1}, {DEVICE_CUDA, 0}, {DEVICE_CPU, 0}};
    const int32_t layers[] = {20, 9, 3};
    cr_expect(settings.device_count == 3 && settings.layer_split_count == 3);
    cr_expect_arr_eq(settings.devices, devices, sizeof devices);
    cr_expect_arr_eq(settings.layer_split, layers, sizeof layers);
}

Test(settings, dummy_weights_may_have_any_type) {
    read_settings(LIST("m", "-q", "Q4_K_M", "--load-format", "dummy"),
                  LIST("PAGODA_QUANTIZATION=fp8"));
    cr_expect_str_eq(settings.weight_type, "Q4_K_M");
    cr_expect_eq(settings.quantization, PRECISION_AUTO);
    read_settings(LIST("m", "-q", "fp8"), LIST("PAGODA_QUANTIZATION=Q4_K_M"));
    cr_expect(settings.weight_type == NULL && settings.quantization == PRECISION_FP8);
}

Test(settings, the_limit_on_images_is_spelt_as_in_vllm) {
    static char *const flags[] = {
        "--limit-mm-per-prompt=3",
        "--limit-mm-per-prompt=image=3",
        "--limit-mm-per-prompt.image=3",
        "--limit-mm-per-prompt={\"image\": 3, \"video\": 0}",
        "--limit-mm-per-prompt={\"image\": {\"count\": 3}}",
    };
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        read_settings(LIST("m", flags[i]), NOTHING);
        cr_expect_eq(settings.limits.images, 3, "%s", flags[i]);
    }
    ScratchPath file = scratch_write("c.json", "{\"limit_mm_per_prompt\": {\"image\": 0}}");
    read_settings(LIST("m", "--config", file.text), NOTHING);
    cr_expect_eq(settings.limits.images, 0);
}

Test(settings, a_vllm_launch_script_carries_over) {
    read_settings(LIST("--model", "m", "--max_model_len=25.6k", "--max-num-batched-tokens", "8K",
                       "--dtype", "half", "--trust-remote-code", "--enable-auto-tool-choice", "-tp",
                       "1", "--no-enable-prefix-caching", "--device=cuda:3", "--log-level", "DEBUG",
                       "--api-key=a=b", "--block-size", "64"),
                  NOTHING);
    cr_expect_str_eq(settings.model, "m");
    cr_expect_eq(settings.max_model_len, 25600);
    cr_expect_eq(settings.max_num_batched_tokens, 8192);
    cr_expect_eq(settings.dtype, PRECISION_FLOAT16);
    cr_expect_not(settings.enable_prefix_caching);
    cr_expect(settings.devices[0].kind == DEVICE_CUDA && settings.devices[0].index == 3);
    cr_expect_eq(settings.log.level, LOG_LEVEL_DEBUG);
    cr_expect_str_eq(settings.api_keys[0], "a=b");
    cr_expect_eq(settings.block_size, 64);
    read_settings(LIST("m", "--max-model-len", "100", "--max-model-len", "-1"), NOTHING);
    cr_expect_eq(settings.max_model_len, 0);
}

Test(settings, a_flag_wins_over_a_variable_which_wins_over_the_file) {
    ScratchPath file = scratch_write(
        "c.json", "\xEF\xBB\xBF{\r\n\"model\": \"m\", \"port\": 1, \"threads\": 1, \"host\": null,"
                  "\r\n\"max_num_seqs\": 1.0, \"no-enable-prefix-caching\": true}\r\n");
    char *variable = memory_format("PAGODA_CONFIG=%s", file.text);
    read_settings(LIST("--port", "3"), LIST("PAGODA_PORT=2", "PAGODA_THREADS=2", variable));
    cr_expect_eq(settings.port, 3);
    cr_expect_eq(settings.threads, 2);
    cr_expect_eq(settings.max_num_seqs, 1);
    cr_expect_str_eq(settings.model, "m");
    cr_expect_str_eq(settings.host, "127.0.0.1");
    cr_expect_not(settings.enable_prefix_caching);
    free(variable);
}

Test(settings, nothing_is_suggested_for_a_flag_like_no_other) {
    Error error;
    cr_assert_eq(settings_read(LIST("m", "--zzz", "1"), NOTHING, &settings, &error),
                 STATUS_INVALID);
    cr_expect_str_eq(error.message, "unknown flag '--zzz'");
}

Test(settings, a_mistake_is_named) {
    static const struct {
        char *flag, *value;
        const char *words;
    } cases[] = {
        {"--prot", "1", "unknown flag '--prot'; did you mean '--port'?"},
        {"--max-model-length=1", NULL, "did you mean '--max-model-len'?"},
        {"--max-seqs", "1", "did you mean '--max-num-seqs'?"},
        {"--no-port", NULL, "unknown flag"},
        {"--port", "65536", "--port: must be a whole number from 0 to 65535, not '65536'"},
        {"--port", "80.5", "whole number"},
        {"--port", "0x50", "whole number"},
        {"--port", "", "whole number"},
        {"--port", NULL, "--port needs a value"},
        {"--api-key", "--no-auth", "--api-key needs a value"},
        {"--api-key", "", "--api-key: the KEY is empty"},
        {"--gpu-memory-utilization", "90", "from 0.001 to 1"},
        {"--gpu-memory-utilization", "nan", "from 0.001 to 1"},
        {"--block-size", "24", "one of 16, 32, 64, 128, 256"},
        {"--device", "cuda:x", "--device: must be auto, cpu, cuda, cuda:N, vulkan or vulkan:N"},
        {"--device", "cuda:cpu", "not 'cuda:cpu'"},
        {"--device", "cpu,", "not ''"},
        {"--device", "cuda,auto", "a list must name each device"},
        {"--device", "cpu,cpu,cpu,cpu,cpu,cpu,cpu,cpu,cpu", "at most 8 devices"},
        {"--layer-split", "4,0", "--layer-split: must be a whole number from 1"},
        {"--layer-split", "4,4", "a number for each of --device's 1, and has 2"},
        {"--quantization", "Q4_K_M", "need --load-format dummy"},
        {"--limit-mm-per-prompt", "{image: 1}", "must be as in {\"image\": 4}"},
        {"--limit-mm-per-prompt", "{\"image\": -1}", "from 0 to 1024"},
        {"--keep", "-2", "from -1 to"},
        {"--no-auth=maybe", NULL, "true or false"},
        {"other", NULL, "one argument too many: 'other'"},
        {"--hf-token=first", "second", "one argument too many after --hf-token"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        expect_refusal(LIST("m", cases[i].flag, cases[i].value), NOTHING, STATUS_INVALID,
                       cases[i].words);
    }
    expect_refusal(NOTHING, NOTHING, STATUS_INVALID, "name a model");
    expect_refusal(LIST("m"), LIST("PAGODA_THREADS=0"), STATUS_INVALID, "PAGODA_THREADS: must be");
}

Test(settings, a_missing_feature_is_refused_as_such) {
    static char *const flags[] = {"--kv-cache-dtype=fp8_e5m2", "--tensor-parallel-size=2"};
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        expect_refusal(LIST("m", flags[i]), NOTHING, STATUS_UNSUPPORTED, "not in this version");
    }
    read_settings(LIST("m", "--no-context-shift", "--quantization", "None"), NOTHING);
}

Test(settings, a_mistake_in_the_file_is_named) {
    static const struct {
        const char *text;
        Status status;
        const char *words;
    } cases[] = {
        {"{\"prot\": 1}", STATUS_INVALID, "c.json: unknown key 'prot'; did you mean 'port'?"},
        {"{\"port\": -1}", STATUS_INVALID, "c.json: port: must be a whole number"},
        {"{\"port\": [1]}", STATUS_INVALID, "port: must be a string"},
        {"{\"port\": 1,\n\"port\": 2}", STATUS_INVALID, "line 2: duplicate"},
        {"{\"port\": 1,\r\n}", STATUS_INVALID, "no comma may follow the last item"},
        {"{\n// A note\n}", STATUS_INVALID, "JSON has no comments"},
        {"\r\n", STATUS_INVALID, "the file is empty"},
        {"{\"max-n\": 1, \"max_n\": 2}", STATUS_INVALID, "'max-n' and 'max_n' are the same"},
        {"{\"version\": null, \"port\": -1}", STATUS_INVALID, "port: must be"},
        {"{\"config\": \"c.json\"}", STATUS_INVALID, "cannot name another file"},
        {"{\"version\": \"one\"}", STATUS_INVALID, "version: must be"},
        {"{\"novelty\": 1, \"version\": 2}", STATUS_UNSUPPORTED, "version 2 needs a newer Pagoda"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ScratchPath file = scratch_write("c.json", cases[i].text);
        expect_refusal(LIST("m", "--config", file.text), NOTHING, cases[i].status, cases[i].words);
    }
}

Test(settings, only_a_misspelt_variable_draws_a_warning, .init = cr_redirect_stderr) {
    read_settings(LIST("m"), LIST("PAGODA_PORT=tcp://10.0.0.1:80", "PAGODA_SERVICE_HOST=10.0.0.1",
                                  "PAGODA_PORT_80_TCP_PORT=80", "PAGODA_WEB_PORT=tcp://10.0.0.2:80",
                                  "PAGODA_TEST_DEVICE=cuda", "PAGODA_API_KEY=",
                                  "PAGODA_API_KYE=secret", "PAGODA_HOST=MY_SERVICE_NAME"));
    cr_expect_eq(settings.port, 8000);
    cr_expect_null(settings.api_keys[0]);
    cr_expect_str_eq(settings.host, "MY_SERVICE_NAME");
    fclose(stderr);
    char log[512] = "";
    cr_assert_gt(fread(log, 1, sizeof log - 1, cr_get_redirected_stderr()), 0);
    cr_expect_str_eq(strchr(log, ' '), " warning PAGODA_API_KYE is ignored: unknown flag "
                                       "'--api-kye'; did you mean '--api-key'?\n");
}

Test(settings, only_loopback_is_served_without_keys) {
    static const struct {
        char *host, *flag;
        Status status;
    } cases[] = {
        {"localhost", NULL, STATUS_OK},
        {"127.1.2.3", NULL, STATUS_OK},
        {"::1", NULL, STATUS_OK},
        {"::", NULL, STATUS_INVALID},
        {"0.0.0.0", NULL, STATUS_INVALID},
        {"127.example.com", NULL, STATUS_INVALID},
        {"0.0.0.0", "--no-auth", STATUS_OK},
        {"0.0.0.0", "--api-key=k", STATUS_OK},
        {"0.0.0.0", "--tenants=t.json", STATUS_OK},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        read_settings(LIST("m", "--host", cases[i].host, cases[i].flag), NOTHING);
        cr_expect_eq(settings_check_serving(&settings, &(Error){0}), cases[i].status, "case %zu",
                     i);
    }
}

static Status check_serving(char *const *arguments, char *const *environment, Error *error) {
    read_settings(arguments, environment);
    return settings_check_serving(&settings, error);
}

Test(settings, other_servers_variables_turn_on_keys_and_tls, .init = cr_redirect_stderr) {
    read_settings(LIST("m"), LIST("LLAMA_API_KEY=second", "VLLM_API_KEY=first"));
    cr_expect_str_eq(settings.api_keys[0], "first");
    read_settings(LIST("m"), LIST("PAGODA_API_KEY=", "LLAMA_API_KEY= from a file\r\n"));
    cr_expect_str_eq(settings.api_keys[0], "from a file");
    read_settings(LIST("m", "--api-key=own"), LIST("VLLM_API_KEY=other"));
    cr_expect_str_eq(settings.api_keys[0], "own");
    read_settings(LIST("m"), LIST("LLAMA_ARG_SSL_CERT_FILE=c.pem", "LLAMA_ARG_SSL_KEY_FILE=k.pem"));
    cr_expect_str_eq(settings.ssl_certfile, "c.pem");
    cr_expect_str_eq(settings.ssl_keyfile, "k.pem");
}

Test(settings, a_variable_that_fails_to_guard_the_server_is_named, .init = cr_redirect_stderr) {
    static char *const variables[] = {
        "PAGODA_API_KEY=",        "PAGODA_TENANTS=",         "VLLM_API_KEY=",
        "VLLM_API_KEY= \n",       "LLAMA_API_KEY=hush,b",    "LLAMA_ARG_API_KEY_FILE=keys",
        "PAGODA_API_KYE=hush",    "PAGODA_APIKEY=",          "PAGODA_TENANTS_FILE=t.json",
        "PAGODA_TENNANTS=t.json", "PAGDOA_API_KEY=hush",     "pagoda_api_key=hush",
        "PAGODA_AUTH_TOKEN=hush", "VLLM_API_KEYS=hush",      "PAGODA_SSL_CERTFILE=",
        "PAGODA_TLS_CERT=c.pem",  "LLAMA_ARG_SSL_KEY_FILE=",
    };
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        Error error;
        cr_assert_eq(check_serving(LIST("m", "--no-auth"), LIST(variables[i]), &error),
                     STATUS_INVALID, "%s", variables[i]);
        cr_expect_eq(strncmp(error.message, variables[i], strcspn(variables[i], "=")), 0);
        cr_expect_null(strstr(error.message, "hush"));
        cr_expect_eq(check_serving(LIST("m", "--tenants=t.json", "--ssl-certfile=c.pem"),
                                   LIST(variables[i]), &error),
                     STATUS_OK, "%s", variables[i]);
    }
    expect_refusal(LIST("m"), LIST("PAGODA_API_KEY= "), STATUS_INVALID, "is blank");
    ScratchPath file = scratch_write("c.json", "{\"tenants\": \"\"}");
    expect_refusal(LIST("m", "--config", file.text), NOTHING, STATUS_INVALID, "tenants: the FILE");
}

Test(settings, no_other_variable_keeps_a_keyless_server_from_starting, .init = cr_redirect_stderr) {
    char *const *environment =
        LIST("OPENAI_API_KEY=a", "OLLAMA_API_KEY=a", "HF_TOKEN=a", "SSL_CERT_FILE=a",
             "PAGODA_PORT=", "PAGODA_NO_AUTH=", "PAGODA_KV_CACHE_TOKEN=1", "PAGODA_TEST_KEY=a",
             "PAGODA_TENANTS_SERVICE_HOST=10.0.0.1", "PAGODA_AUTH_PORT=tcp://10.0.0.1:80");
    cr_expect_eq(check_serving(LIST("m"), environment, &(Error){0}), STATUS_OK);
    cr_expect_not(settings_have_keys(&settings));
}

Test(settings, the_hub_variables_are_honoured) {
    read_settings(LIST("m"), LIST("HOME=/nowhere"));
    cr_expect_str_eq(settings.hub.cache, "/nowhere/.cache/huggingface/hub");
    cr_expect_str_eq(settings.hub.endpoint, "https://huggingface.co");
    cr_expect(settings.hub.token == NULL && !settings.hub.offline);

    scratch_write("token", "saved\r\n");
    char *home = memory_format("HF_HOME=%s", scratch_path("").text);
    read_settings(LIST("m"), LIST(home, "HF_ENDPOINT=http://mirror/", "HF_HUB_OFFLINE=YES"));
    cr_expect_str_eq(settings.hub.token, "saved");
    cr_expect_str_eq(settings.hub.endpoint, "http://mirror");
    cr_expect(settings.hub.offline);

    char *old_token = "HUGGING_FACE_HUB_TOKEN=old";
    char *old_cache = "HUGGINGFACE_HUB_CACHE=/old";
    read_settings(LIST("m"), LIST(home, old_token, old_cache));
    cr_expect_str_eq(settings.hub.token, "old");
    cr_expect_str_eq(settings.hub.cache, "/old");

    read_settings(LIST("m"), LIST(home, old_token, old_cache, "HF_TOKEN=given", "HOME=/h",
                                  "HF_HUB_CACHE=~/models"));
    cr_expect_str_eq(settings.hub.token, "given");
    cr_expect_str_eq(settings.hub.cache, "/h/models");
    free(home);
}

Test(settings, the_example_file_reads) {
    read_settings(LIST("--config", "config/examples/pagoda.json"), NOTHING);
    cr_expect_str_eq(settings.served_model_names[0], "smol");
}

Test(settings, the_reference_page_has_the_table) {
    Bytes table = {0};
    bytes_format(&table, "| Flag | Default | Meaning |\n|---|---|---|\n");
    for (size_t i = 0; i < settings_options.count; i++) {
        const Option *option = &settings_options.items[i];
        const char *fallback = option->initial != NULL ? option->initial : option->otherwise;
        if (option->help != NULL) {
            const char *placeholder = option->placeholder != NULL ? option->placeholder : "";
            bytes_format(&table, "| `%s%s", option->flag, *placeholder != '\0' ? " " : "");
            for (; *placeholder != '\0'; placeholder++) { // A bare bar would end the cell.
                bytes_format(&table, "%s%c", *placeholder == '|' ? "\\" : "", *placeholder);
            }
            bytes_format(&table, "` | %s | %s |\n", fallback != NULL ? fallback : "", option->help);
        }
    }
    bytes_format(&table, "\n");
    Bytes page = {0};
    cr_assert_eq(file_read_text("docs/reference/cli.md", 1 << 20, &page, &(Error){0}), STATUS_OK);
    if (strstr(page.data, table.data) == NULL) {
        fputs(table.data, stdout);
        cr_expect_fail("docs/reference/cli.md must hold the table that is printed above");
    }
    bytes_free(&page);
    bytes_free(&table);
}
