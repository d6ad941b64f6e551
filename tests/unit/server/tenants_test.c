#include "server/tenants/tenants_store.h"

#include <math.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>

#include "config/base/file.h"
#include "config/base/memory.h"
#include "tests/unit/quoted_json.h"
#include "tests/unit/scratch.h"

// The SHA-256 of "abc", from FIPS 180, and another digest.
#define ABC "'sha256': 'BA7816BF8F01CFEA414140DE5DAE2223b00361a396177a9cb410ff61f20015ad'"
#define OTHER "'sha256': '0000000000000000000000000000000000000000000000000000000000000000'"

static TenantsFile file;
static TenantsEdit edit;
static Error error;

static void clean_up(void) {
    tenants_free(&file);
    tenants_edit_free(&edit);
    scratch_remove();
}

TestSuite(tenants, .timeout = 60, .fini = clean_up);

// The file is saved as Windows would save it.
static ScratchPath write_tenants(const char *list) {
    char *quoted = memory_format("\xEF\xBB\xBF{'version': 1,\r\n'tenants': [%s]}\r\n", list);
    char *text = quoted_json_text(quoted);
    ScratchPath path = scratch_write("t.json", text);
    free(text);
    free(quoted);
    return path;
}

static void read_tenants(const char *path) {
    tenants_free(&file);
    cr_assert_eq(tenants_read(path, &file, &error), STATUS_OK, "%s", error.message);
}

static Status apply(const char *path, TenantsEdit wanted) {
    tenants_edit_free(&edit);
    edit = wanted;
    edit.by = "a test";
    AUTO(tenants_free) TenantsFile result = {0};
    return tenants_store_edit(path, &edit, &result, &error);
}

static Status add_key(const char *path, const char *tenant) {
    return apply(path, (TenantsEdit){EDIT_ADD_KEY, .tenant = tenant,
                                     .fields = json_pack("{ss}", "role", "admin")});
}

static Status revoke_key(const char *path, const char *tenant, const char *key) {
    return apply(path, (TenantsEdit){EDIT_REVOKE_KEY, .tenant = tenant, .key = key});
}

Test(tenants, every_field_is_read) {
    read_tenants(write_tenants("{'name': 'r&d é', 'weight': 2.5, 'keys': [{'id': 'k1', " ABC
                               ", 'role': 'gateway'}], 'limits': {'requests_per_minute': 0,"
                               "'tokens_per_minute': 2e5, 'tokens_per_day': 50000000000,"
                               "'max_running': 4.0, 'max_queued': 5, 'max_kv_share': 0.5}},"
                               "{'name': 'b', 'keys': [{'id': 'k1', " OTHER "}], 'weight': null}")
                     .text);
    cr_assert_eq(file.count, 2);
    const TenantEntry *full = &file.tenants[0];
    cr_expect_str_eq(full->name, "r&d é");
    TenantPolicy policy = {2.5, {0, 2e5, 5e10, INFINITY, 4, 5, 0.5}};
    cr_expect_arr_eq(&full->policy, &policy, sizeof policy);
    cr_expect_arr_eq(full->keys[0].digest.bytes, tenants_digest(slice_of("abc")).bytes, 32);
    cr_expect_eq(full->keys[0].role, ROLE_GATEWAY);

    const TenantEntry *bare = &file.tenants[1];
    cr_expect_eq(bare->policy.weight, 1);
    cr_expect_eq(bare->keys[0].role, ROLE_USER);
    for (Limit limit = 0; limit < LIMIT_COUNT; limit++) {
        cr_expect(isinf(bare->policy.limits[limit]));
    }
}

Test(tenants, a_mistake_is_named) {
    static const char *const cases[][2] = {
        {"{'name': 'a', 'keys': [], 'wieght': 2}",
         "t.json: tenant 'a': unknown field 'wieght'; did you mean 'weight'?"},
        {"{'Name': 'a', 'keys': []}", "tenants[0]: unknown field 'Name'; did you mean 'name'?"},
        {"{'name': 'a', 'keys': [], 'limits': {'token_per_day': 1}}",
         "limits: unknown field 'token_per_day'; did you mean 'tokens_per_day'?"},
        {"{'name': 'a', 'keys': []}, {'name': 'a', 'keys': []}", "tenant 'a': duplicate name"},
        {"{'name': 'a', 'keys': [], 'limits': {'max_queued': -1}}",
         "tenant 'a': limits: max_queued: must be a whole number from 0 to 1000000000, not -1"},
        {"{'name': 'a', 'keys': [], 'limits': {'max_running': 0}}", "max_running: must be"},
        {"{'name': 'a', 'keys': [], 'limits': {'max_running': 1.5}}", "max_running: must be"},
        {"{'name': 'a', 'keys': [], 'limits': {'max_kv_share': 50}}", "max_kv_share: must be"},
        {"{'name': 'a', 'keys': [], 'limits': {'tokens_per_day': '5'}}", "not \"5\""},
        {"{'name': 'a', 'keys': [], 'limits': []}", "limits: must be an object"},
        {"{'name': 'a', 'keys': [], 'weight': 0}", "weight: must be a number from 0.001"},
        {"{'name': 'a'}", "tenant 'a': keys: is missing"},
        {"{'keys': []}", "tenants[0]: name: is missing"},
        {"'a'", "tenants[0]: must be an object"},
        {"{'name': '', 'keys': []}", "name: must be 1 to 128 bytes long"},
        {"{'name': 'a\\nb', 'keys': []}", "no control character"},
        {"{'name': 'a\\u00a0', 'keys': []}", "must not begin or end with a space"},
        {"{'name': 'a', 'keys': [{'id': 'k', 'sha256': 'abc'}]}", "keys[0]: sha256: must be 64"},
        {"{'name': 'a', 'keys': [{'id': 'k', " ABC ", 'role': 'root'}]}",
         "role: must be one of user, admin, gateway, not 'root'"},
        {"{'name': 'a', 'keys': [{'id': 'k', " ABC "}, {'id': 'k', " OTHER "}]}",
         "keys[1]: duplicate id 'k'"},
        {"{'name': 'a', 'keys': [{'id': 'k', " ABC "}]}, {'name': 'b', 'keys': [{'id': 'l', " ABC
         "}]}",
         "tenant 'b': keys[0]: duplicate sha256"},
        {"{'name': 'a', 'keys': [], 'limits': {'cost_per_month': 0.0000001}}",
         "at most 6 decimals, not 1e-7"},
        {"{'name': 'a', 'keys': [], 'models': 'chat'}", "models: must be a list"},
        {"{'name': 'a', 'keys': [], 'models': ['chat', 5]}", "models[1]: must be a model's name"},
        {"{'name': 'a', 'keys': [{'id': 'k', " ABC ", 'limits': {'max_running': 1}}]}",
         "keys[0]: limits: max_running: is for a tenant"},
        {"{'name': 'a', 'keys': [{'id': 'k', " ABC ", 'expires': '01/02/2027'}]}",
         "expires: must be a date"},
        {"{'name': 'a', 'keys': [{'id': 'k', " ABC ", 'expires': '2027-02-30'}]}",
         "expires: must be a date"},
        {"{'name': 'a', 'keys': [{'id': 'k', " ABC ", 'expires': '2027-02-03T10:00:00'}]}",
         "a time with its zone"},
        {"\n{'name': 'a', 'keys': [],}", "t.json: line 3:"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_expect_eq(tenants_read(write_tenants(cases[i][0]).text, &file, &error), STATUS_INVALID);
        cr_expect(strstr(error.message, cases[i][1]), "case %zu: %s", i, error.message);
    }
}

Test(tenants, a_newer_version_is_neither_read_nor_changed) {
    static const char newer[] = "{\"teams\": [], \"version\": 2}";
    ScratchPath path = scratch_write("t.json", newer);
    cr_expect_eq(tenants_read(path.text, &file, &error), STATUS_UNSUPPORTED);
    cr_expect(strstr(error.message, "version 2 needs a newer Pagoda"));
    cr_expect_eq(add_key(path.text, "a"), STATUS_UNSUPPORTED);
    Bytes text = {0};
    cr_assert_eq(file_read_text(path.text, 1 << 10, &text, &error), STATUS_OK);
    cr_expect_str_eq(bytes_slice(&text).data, newer);
    bytes_free(&text);
}

Test(tenants, adding_and_revoking_a_key_leaves_the_rest_as_it_was) {
    read_tenants("config/examples/tenants.json");
    json_t *before = json_incref(file.document);
    ScratchPath path = scratch_write_json("t.json", before);
    ScratchPath link = scratch_path("link.json");
    cr_assert_eq(symlink("t.json", link.text), 0);

    cr_assert_eq(add_key(link.text, "support"), STATUS_OK);
    read_tenants(path.text);
    cr_assert_eq(file.tenants[1].key_count, 1);
    cr_expect_eq(file.tenants[1].keys[0].role, ROLE_ADMIN);
    cr_expect_arr_eq(file.tenants[1].keys[0].digest.bytes,
                     tenants_digest(slice_of(edit.secret)).bytes, 32);

    AUTO_FREE char *id = memory_format("%s", file.tenants[1].keys[0].id);
    cr_expect_eq(revoke_key(link.text, "search", id), STATUS_NOT_FOUND);
    cr_expect_eq(revoke_key(link.text, NULL, id), STATUS_OK);
    read_tenants(path.text);
    cr_expect(json_equal(before, file.document));
    json_decref(before);
}

Test(tenants, a_leaked_key_is_revoked_without_its_id) {
    ScratchPath path = write_tenants("{'name': 'a', 'keys': [{'id': 'k', " OTHER "}]},"
                                     "{'name': 'b', 'keys': [{'id': 'k', " ABC "}]}");
    cr_expect_eq(revoke_key(path.text, NULL, "abc"), STATUS_OK);
    read_tenants(path.text);
    cr_expect(file.tenants[0].key_count == 1 && file.tenants[1].key_count == 0);
}

Test(tenants, revoking_from_a_missing_file_says_that_it_is_missing) {
    cr_expect_neq(revoke_key(scratch_path("lost.json").text, NULL, "k"), STATUS_OK);
    cr_expect(strstr(error.message, "lost.json: No such file"), "%s", error.message);
}

Test(tenants, an_id_that_two_tenants_use_needs_the_tenant) {
    ScratchPath path = write_tenants("{'name': 'a', 'keys': [{'id': 'k', " ABC "}]},"
                                     "{'name': 'b', 'keys': [{'id': 'k', " OTHER "}]}");
    cr_expect_eq(revoke_key(path.text, NULL, "k"), STATUS_INVALID);
    cr_expect_eq(revoke_key(path.text, "b", "k"), STATUS_OK);
    read_tenants(path.text);
    cr_expect(file.tenants[0].key_count == 1 && file.tenants[1].key_count == 0);
}

Test(tenants, a_failed_write_leaves_the_file_whole) {
    ScratchPath path = write_tenants("{'name': 'a', 'keys': []}");
    signal(SIGXFSZ, SIG_IGN);
    cr_assert_eq(setrlimit(RLIMIT_FSIZE, &(struct rlimit){100, 100}), 0);
    cr_expect_eq(add_key(path.text, "a"), STATUS_SYSTEM);
    read_tenants(path.text);
    cr_expect_eq(file.tenants[0].key_count, 0);
    cr_assert_eq(remove(path.text), 0);
    cr_expect_eq(rmdir(scratch_path("").text), 0, "a draft is left behind");
}
