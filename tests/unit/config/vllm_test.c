#include "config/vllm.h"

#include <criterion/criterion.h>
#include <criterion/redirect.h>

#include "config/base/memory.h"
#include "tests/unit/config/settings_reading.h"
#include "tests/unit/quoted_json.h"

TestSuite(vllm, .timeout = 60, .init = cr_redirect_stderr, .fini = clean_up);

static void expect_json(const json_t *value, const char *quoted) {
    json_t *expected = quoted_json_parse(quoted);
    char *text = json_dumps(value, 0);
    cr_expect(json_equal(value, expected), "%s is not %s", text, quoted);
    free(text);
    json_decref(expected);
}

Test(vllm, no_flag_is_listed_twice) {
    OptionTable table = vllm_extend_options(settings_options, &settings);
    json_t *names = json_object();
    for (const Option *option = table.items; option < table.items + table.count; option++) {
        cr_expect_null(json_object_get(names, option->flag), "%s", option->flag);
        json_object_set_new(names, option->flag, json_true());
        json_object_set_new(names, option->alias, json_true());
    }
    json_decref(names);
    free((Option *)table.items);
}

Test(vllm, tuning_is_passed_over_with_one_line_each) {
    ScratchPath file = scratch_write("c.yaml", "swap-space: 4\ncudagraph-capture-sizes: []\n");
    read_settings(LIST("--enforce-eager", "--swap_space", "8", "m", "-O3", "-cc.mode=3", "-ep",
                       "--cuda-graph-sizes", "1", "2", "--max-logprobs", "-1",
                       "--no-async-scheduling", "-q", "awq", "--config", file.text),
                  LIST("VLLM_USE_DEEP_GEMM=secret", "VLLM_SERVICE_HOST=10.0.0.1", "VLLM_UNSET="));
    cr_expect_str_eq(settings.model, "m");
    cr_expect_null(settings.weight_type);
    fclose(stderr);
    char log[4096] = "";
    cr_assert_gt(fread(log, 1, sizeof log - 1, cr_get_redirected_stderr()), 0);
    int lines = 0;
    for (const char *line = log; (line = strstr(line, " has no effect: ")) != NULL; line++) {
        lines++;
    }
    cr_expect_eq(lines, 11, "%s", log);
    cr_expect(strstr(log, "vLLM's --swap-space has") && strstr(log, "VLLM_USE_DEEP_GEMM has"));
    cr_expect_null(strstr(log, "secret"));
}

Test(vllm, what_would_change_a_reply_or_a_caller_is_refused_unless_it_asks_for_nothing) {
    static char *const pairs[][2] = {
        {"--pipeline-parallel-size=1", "--pipeline-parallel-size=2"},
        {"--runner=generate", "--runner=draft"},
        {"--no-enable-tower-connector-lora", "--enable-tower-connector-lora"},
        {"--ssl-cert-reqs=0", "--ssl-cert-reqs=2"},
        {"--allowed-methods=[\"*\"]", "--allowed-methods=[\"GET\"]"},
        {"--middleware=[]", "--middleware=auth.Check"},
        {"--mm-processor-kwargs={}", "--mm-processor-kwargs={\"max_pixels\": 9}"},
        {"--structured-outputs-config.backend=guidance",
         "--structured-outputs-config.enable_in_reasoning=true"},
        {"--structured-outputs-config.disable_any_whitespace=false",
         "--mm-processor-kwargs.do_image_splitting=false"},
        {"--tokenizer=m", "--tokenizer=other"},
        {"--tokenizer-revision=main", "--tokenizer-revision=v2"},
    };
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        read_settings(LIST("m", pairs[i][0]), NOTHING);
        char *name = memory_format("%.*s: ", (int)strcspn(pairs[i][1], "=."), pairs[i][1]);
        expect_refusal(LIST("m", pairs[i][1]), NOTHING, STATUS_UNSUPPORTED, name);
        free(name);
    }
    read_settings(LIST("m"), LIST("VLLM_USE_MODELSCOPE=False"));
    expect_refusal(LIST("m"), LIST("VLLM_USE_MODELSCOPE=1"), STATUS_UNSUPPORTED, "MODELSCOPE: ");
}

Test(vllm, a_mistake_is_still_one) {
    static char *const cases[][2] = {
        {"--enforce-eagre", "did you mean '--enforce-eager'?"},
        {"--enforce-eager=maybe", "true or false"},
        {"--swap-space", "needs a value"},
        {"--spec-method=ngrma", "not 'ngrma'"},
        {"--speculative-config={\"method\": \"eagel\"}", "method: must be one of"},
        {"--quantization=bitsandbytes", "not 'bitsandbytes'"},
        {"--hf-overrides={'a': 1}", "must be a JSON object: string or '}' expected"},
        {"--hf-overrides=[]", "must be a JSON object"},
        {"--hf-overrides..a=1", "a name must follow"},
        {"--hf-overrides.a=\xff", "must be UTF-8"},
        {"--port.a=1", "--port: it has no members"},
        {"--limit-mm-per-prompt=image=1,video", "must be as in"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        expect_refusal(LIST("m", cases[i][0]), NOTHING, STATUS_INVALID, cases[i][1]);
    }
}

Test(vllm, dotted_flags_build_one_object) {
    read_settings(LIST("m", "--hf_overrides.Rope_A.b", "2.5", "--hf-overrides.Rope_A.c=x=1",
                       "--hf-overrides.d+", "e,f", "--hf-overrides.d+=g", "--hf-overrides.h=false",
                       "--rope-theta", "5", "--limit-mm-per-prompt.video", "0"),
                  NOTHING);
    expect_json(settings.hf_overrides, "{'Rope_A': {'b': 2.5, 'c': 'x=1'}, 'd': ['e', 'f', 'g'], "
                                       "'h': false, 'rope_theta': 5}");
    cr_expect_eq(settings.limits.images, 16);
    read_settings(LIST("m", "--limit-mm-per-prompt", "video=0,image=2"), NOTHING);
    cr_expect_eq(settings.limits.images, 2);
}

Test(vllm, a_speculative_config_names_its_drafter) {
    read_settings(LIST("m", "-sc.method=ngram", "-sc.num_speculative_tokens=3"), NOTHING);
    cr_expect_eq(settings.speculation, SPECULATION_NGRAM);
    cr_expect_eq(settings.draft_tokens, 3);
    read_settings(LIST("m", "-sc.method=qwen3_next_mtp"), NOTHING);
    cr_expect(settings.speculation == SPECULATION_MTP && settings.draft_tokens == 0);
    read_settings(LIST("m", "-sc.model=org/small", "-sc.revision=v2"), NOTHING);
    cr_expect_eq(settings.speculation, SPECULATION_DRAFT_MODEL);
    cr_expect_str_eq(settings.draft_model, "org/small");
    cr_expect_str_eq(settings.draft_revision, "v2");
    read_settings(LIST("m", "--spec-method=none", "--spec-model=org/small"), NOTHING);
    cr_expect_eq(settings.speculation, SPECULATION_NONE);
    static char *const others[] = {"{\"method\": \"suffix\"}",
                                   "{\"method\": \"eagle\", \"model\": \"org/head\"}"};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        read_settings(LIST("m", "--speculative-config", others[i]), NOTHING);
        cr_expect_eq(settings.speculation, SPECULATION_NONE);
        cr_expect_not_null(json_object_get(settings.passed_over, "--speculative-config"));
    }
}

Test(vllm, a_list_never_swallows_the_model) {
    read_settings(LIST("--api-key", "k", "m"), LIST("PAGODA_MODEL=other"));
    cr_expect_str_eq(settings.model, "m");
    cr_expect_null(settings.api_keys[1]);
    read_settings(LIST("--served-model-name", "a", "b", "a", "--model", "m"), NOTHING);
    cr_expect_str_eq(settings.model, "m");
    cr_expect_str_eq(settings.served_model_names[1], "b");
    cr_expect_null(settings.served_model_names[2]);
}

Test(vllm, a_flags_keys_replace_the_files) {
    ScratchPath file = scratch_write("c.yml", "api-key: [old, older, oldest]\n");
    read_settings(LIST("m", "--config", file.text, "--api-key", "new", " newer\n"), NOTHING);
    cr_expect_str_eq(settings.api_keys[0], "new");
    cr_expect_str_eq(settings.api_keys[1], "newer");
    cr_expect_null(settings.api_keys[2]);
}

Test(vllm, pagodas_own_settings_win_over_its_variables) {
    char *const *environment = LIST("VLLM_BATCH_INVARIANT=1", "VLLM_LOGGING_LEVEL=DEBUG",
                                    "HF_HUB_CACHE=/shared", "HF_TOKEN=shared");
    read_settings(LIST("m", "--log-level=error", "--download-dir=/own", "--hf-token=own"),
                  environment);
    cr_expect(settings.deterministic && settings.log.level == LOG_LEVEL_ERROR);
    cr_expect_str_eq(settings.hub.cache, "/own");
    cr_expect_str_eq(settings.hub.token, "own");
}

Test(vllm, a_yaml_file_means_what_the_flags_do) {
    ScratchPath file = scratch_write(
        "c.YAML", "\xEF\xBB\xBF---\r\n# A note\r\nversion: 1\r\nmodel: &name org/m\r\n"
                  "served_model_name:\r\n- *name\r\n- 3.10\r\napi-key: 0123\r\nrevision: 1e3\r\n"
                  "host: ~\r\nmax-model-len: 8k # So far\r\nenable-prefix-caching: No\r\n"
                  "allowed-origins: [https://a.example]\r\nlimit-mm-per-prompt.image: 3\r\n"
                  "limit-mm-per-prompt.video: 0\r\noverride-generation-config: '{\"top_k\": 2}'\r\n"
                  "default-chat-template-kwargs:\r\n  a: False\r\n  b: [0.5, '1', c, null]\r\n---");
    read_settings(LIST("--config", file.text), NOTHING);
    cr_expect_str_eq(settings.served_model_names[0], "org/m");
    cr_expect_str_eq(settings.served_model_names[1], "3.10");
    cr_expect_str_eq(settings.api_keys[0], "0123");
    cr_expect_str_eq(settings.hub.revision, "1e3");
    cr_expect_str_eq(settings.host, "127.0.0.1");
    cr_expect_str_eq(settings.allowed_origins, "[\"https://a.example\"]");
    cr_expect(settings.max_model_len == 8000 && settings.limits.images == 3);
    cr_expect_not(settings.enable_prefix_caching);
    expect_json(settings.generation_overrides, "{'top_k': 2}");
    expect_json(settings.template_variables, "{'a': false, 'b': [0.5, '1', 'c', null]}");
}

Test(vllm, json_under_a_yaml_name_is_read_as_json) {
    ScratchPath file = scratch_write("c.yaml", "{\n\t\"model\": \"\\ud83d\\ude00\"}");
    read_settings(LIST("--config", file.text), NOTHING);
    cr_expect_str_eq(settings.model, "\xF0\x9F\x98\x80");
}

Test(vllm, a_mistake_in_yaml_is_named) {
    static const char *const cases[][2] = {
        {"prot: 1", "c.yaml: unknown key 'prot'; did you mean 'port'?"},
        {"port: 1\nport: 2", "line 2: duplicate key"},
        {"port:1", "line 1: each setting must be as in"},
        {"hf-overrides:\n\ta: 1", "line 2: found character that cannot start any token (YAML is"},
        {"# Only a note", "the file is empty"},
        {"port: 1\n---\nport: 2", "line 3: a second document"},
        {"model: caf\xe9\n\n\n", "byte 12: invalid"},
        {"api-key: \"a\\0b\"", "may not hold a NUL"},
        {"api-key: []", "api-key: the list is empty"},
        {"api-key: [a, null]", "the KEY is empty"},
        {"a: &a [b, *a]", "an alias must name"},
        {"? [a]\n: b", "a key must be a name"},
        {"a: [[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[", "nested too deeply"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        ScratchPath file = scratch_write("c.yaml", cases[i][0]);
        expect_refusal(LIST("m", "--config", file.text), NOTHING, STATUS_INVALID, cases[i][1]);
    }
}
