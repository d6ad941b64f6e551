#include "config/models.h"

#include "tests/unit/config/settings_reading.h"
#include "tests/unit/quoted_json.h"

static ModelEntries entries;

static void free_all(void) {
    models_free(&entries);
    clean_up();
}

TestSuite(models_file, .fini = free_all);

static Status read_file(const char *name, const char *quoted, Error *error) {
    static ScratchPath path;
    AUTO_FREE char *text = quoted_json_text(quoted);
    path = scratch_write(name, text);
    models_free(&entries);
    read_settings(LIST("--models", path.text, "--max-model-len", "512", "--hf-overrides",
                       "{\"a\": 1}", "--log-level", "error"),
                  NOTHING);
    return models_read(&settings, &entries, error);
}

static const Settings *read_models(const char *name, const char *quoted) {
    Error error;
    cr_assert_eq(read_file(name, quoted, &error), STATUS_OK, "%s", error.message);
    return &entries.items[0].settings;
}

static void expect_json(const json_t *value, const char *quoted) {
    json_auto_t *expected = quoted_json_parse(quoted);
    cr_expect(json_equal(value, expected), "%s", quoted);
}

Test(models_file, a_model_on_the_command_line_is_a_list_of_one) {
    read_settings(LIST("org/m", "--served-model-name", "a", "b"), NOTHING);
    cr_assert_eq(models_read(&settings, &entries, &(Error){0}), STATUS_OK);
    cr_assert_eq(entries.count, 1);
    cr_expect_str_eq(entries.items[0].settings.model, "org/m");
    cr_expect_str_eq(entries.items[0].settings.served_model_names[1], "b");
}

Test(models_file, an_entry_changes_the_servers_settings_for_itself_alone) {
    const Settings *chat = read_models(
        "m.json", "{'version': 1, 'models': [{'name': 'chat', 'model': 'org/a', 'aliases': "
                  "['gpt-4o'], 'max_model_len': '1k', 'rope-theta': 5, 'trust_remote_code': true, "
                  "'adapters': {'sql': 'org/sql', 'law': {'path': 'l', 'tenant': 't'}}},"
                  "{'model': 'org/b'}]}");
    const Settings *other = &entries.items[1].settings;
    cr_expect_str_eq(chat->served_model_names[0], "chat");
    cr_expect_str_eq(chat->served_model_names[1], "gpt-4o");
    cr_expect_null(chat->served_model_names[2]);
    cr_expect_str_eq(other->served_model_names[0], "org/b");
    cr_expect(chat->max_model_len == 1000 && other->max_model_len == 512);
    cr_expect(chat->enable_lora && !other->enable_lora);
    expect_json(chat->hf_overrides, "{'a': 1, 'rope_theta': 5}");
    expect_json(other->hf_overrides, "{'a': 1}");
    expect_json(chat->adapters,
                "{'sql': {'path': 'org/sql'}, 'law': {'path': 'l', 'tenant': 't'}}");
    expect_json(other->adapters, "{}");
}

Test(models_file, a_relative_path_is_first_sought_beside_the_file) {
    ScratchPath beside = scratch_write("weights", "");
    const Settings *first = read_models(
        "m.yaml", "models:\n- model: weights\n  adapters: {a: weights}\n- model: org/name\n");
    cr_expect_str_eq(first->model, beside.text);
    cr_expect_str_eq(first->served_model_names[0], "weights");
    cr_expect_str_eq(
        json_string_value(json_object_get(json_object_get(first->adapters, "a"), "path")),
        beside.text);
    cr_expect_str_eq(entries.items[1].settings.model, "org/name");
}

Test(models_file, aliases_and_adapters_are_no_part_of_the_recipe) {
    read_models("m.json", "{'models': [{'model': 'm', 'adapters': {'a': 'p'}}]}");
    json_auto_t *before = json_incref(entries.items[0].recipe);
    read_models("m.json", "{'models': [{'model': 'm', 'aliases': 'x', 'adapters': {'b': 'q'}}]}");
    cr_expect(json_equal(before, entries.items[0].recipe));
    read_models("m.json", "{'models': [{'model': 'm', 'seed': 1, 'adapters': {'a': 'p'}}]}");
    cr_expect_not(json_equal(before, entries.items[0].recipe));
}

Test(models_file, a_fault_is_named_with_its_entry) {
    static const char *const cases[][2] = {
        {"{'name': 'a'}", "model 'a': name a model"},
        {"'org/a'", "models[0]: must be an object"},
        {"", "models: must be a list of 1 to 256"},
        {"{'model': 'm', 'port': 1}", "port: it holds for all models, so give --port to the"},
        {"{'model': 'm', 'alias': []}", "'aliases'"},
        {"{'model': 'm', 'Name': 'a'}", "must be spelt 'name'"},
        {"{'model': 'm', 'name': 3}", "name: must be text"},
        {"{'model': 'm', 'aliases': ['']}", "aliases: must be 1 to 128 bytes"},
        {"{'model': 'm', 'max_model_len': 1}", "max_model_len: must be a whole number"},
        {"{'model': 'm', 'adapters': ['p']}", "adapters: must be as in"},
        {"{'model': 'm', 'adapters': {'a': {}}}", "adapter 'a': it needs a path"},
        {"{'model': 'm', 'adapters': {'a': {'path': 'p', 'tenants': 't'}}}", "'tenant'"},
        {"{'model': 'm', 'adapters': {'m': 'p'}}", "'m' is the name of two"},
        {"{'model': 'm'}, {'model': 'n', 'aliases': ['m']}", "'m' is the name of two"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        AUTO_FREE char *text = memory_format("{'models': [%s]}", cases[i][0]);
        Error error = {0};
        cr_expect_eq(read_file("m.json", text, &error), STATUS_INVALID, "%s", text);
        cr_expect(strstr(error.message, cases[i][1]), "'%s' lacks '%s'", error.message,
                  cases[i][1]);
        cr_expect_eq(entries.count, 0);
    }
    cr_expect_eq(read_file("m.json", "{'version': 2}", &(Error){0}), STATUS_UNSUPPORTED);
}

Test(models_file, the_command_line_then_names_no_model) {
    expect_refusal(LIST("m", "--models", "f"), NOTHING, STATUS_INVALID, "a model belongs in an");
    expect_refusal(LIST("--models", "f", "--lora-modules", "a=b"), NOTHING, STATUS_INVALID,
                   "--lora-modules belongs in an entry of f");
}

Test(models_file, lora_modules_take_each_of_vllms_forms) {
    const char *both = "{'a': {'path': 'x=1'}, 'b': {'path': 'y'}}";
    read_settings(LIST("m", "--lora-modules", "a=x=1",
                       "{\"name\": \"b\", \"path\": \"y\", \"base_model_name\": \"m\"}"),
                  LIST("VLLM_ALLOW_RUNTIME_LORA_UPDATING=True"));
    expect_json(settings.adapters, both);
    cr_expect(settings.enable_lora && settings.allow_lora_updating);
    ScratchPath config = scratch_write("c.yaml", "lora-modules:\n- a=x=1\n- {name: b, path: y}\n");
    read_settings(LIST("m", "--config", config.text), NOTHING);
    expect_json(settings.adapters, both);
    expect_refusal(LIST("m", "--lora-modules", "a"), NOTHING, STATUS_INVALID, "NAME=PATH");
    expect_refusal(LIST("m", "--lora-modules", "a=x", "a=y"), NOTHING, STATUS_INVALID, "twice");
}
