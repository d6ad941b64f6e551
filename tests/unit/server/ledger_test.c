#include "server/tenants/ledger.h"

#include <semaphore.h>
#include <signal.h>
#include <sqlite3.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "config/base/memory.h"
#include "server/tenants/ledger_file.h"
#include "server/tenants/usage_formats.h"
#include "tests/unit/scratch.h"

enum {
    NEW_YEAR = 1767225600, // 2026-01-01T00:00:00Z
};

static const Log quiet = {.level = LOG_LEVEL_ERROR + 1};
static ScratchPath path;
static Ledger *ledger;
static sem_t woken;
static Error error;

static void set_up(void) {
    path = scratch_path("usage.db");
    sem_init(&woken, 0, 0);
}

TestSuite(ledger, .timeout = 60, .init = set_up, .fini = scratch_remove);

static void wake(void *semaphore) {
    sem_post(semaphore);
}

static Status open_ledger(void) {
    return ledger_open(path.text, &quiet, wake, &woken, &ledger, &error);
}

static void append(const char *tenant, double time, void *owner) {
    static int serial;
    char id[16];
    snprintf(id, sizeof id, "cmpl-%d", serial++);
    ledger_append(
        ledger,
        &(LedgerRow){id, time, tenant, "k", "m", {10, 4, 2, 0}, OUTCOME_COMPLETED, "", "", {0}},
        owner);
}

static size_t await_receipts(const LedgerReceipt **receipts) {
    size_t count = 0;
    while (count == 0) {
        sem_wait(&woken);
        count = ledger_take_receipts(ledger, receipts);
    }
    return count;
}

static bool commit(const char *tenant, double time) {
    append(tenant, time, NULL);
    const LedgerReceipt *receipts = NULL;
    cr_assert_eq(await_receipts(&receipts), 1);
    return receipts[0].committed;
}

// Runs statements on a connection of its own, and gives the first column of the last.
static int64_t ask(const char *statements) {
    sqlite3 *database = NULL;
    cr_assert_eq(sqlite3_open(path.text, &database), SQLITE_OK);
    int64_t answer = 0;
    while (*statements != '\0') {
        sqlite3_stmt *statement = NULL;
        cr_assert_eq(sqlite3_prepare_v2(database, statements, -1, &statement, &statements), 0);
        cr_assert_geq(sqlite3_step(statement), SQLITE_ROW);
        answer = sqlite3_column_int64(statement, 0);
        sqlite3_finalize(statement);
    }
    sqlite3_close(database);
    return answer;
}

// Gives the lines of its CSV that follow the headings, each ended by a space.
static Status report(UsageQuery query, size_t most_rows, Bytes *lines) {
    AUTO(usage_free) UsageReport sums = {0};
    const char *field = NULL;
    Status status = usage_begin(&query, most_rows, &sums, &field, &error);
    TRY(error_wrap(&error, status, "%s", field));
    TRY(usage_add_ledger(&sums, path.text, &error));
    usage_write_csv(&sums, lines);
    bytes_consume(lines, strcspn(lines->data, "\n") + 1);
    for (char *end; (end = strchr(lines->data, '\n')) != NULL;) {
        *end = ' ';
    }
    return STATUS_OK;
}

static void expect_report(UsageQuery query, const char *expected) {
    AUTO_FREE Bytes lines = {0};
    cr_assert_eq(report(query, 100, &lines), STATUS_OK, "%s", error.message);
    cr_expect_str_eq(lines.data, expected);
}

Test(ledger, a_receipt_means_that_the_row_can_be_read) {
    static char owners[2000];
    cr_assert_eq(open_ledger(), STATUS_OK, "%s", error.message);
    for (size_t i = 0; i < COUNT_OF(owners); i++) {
        append("a", NEW_YEAR, &owners[i]);
    }
    for (size_t seen = 0; seen < COUNT_OF(owners);) {
        const LedgerReceipt *receipts = NULL;
        size_t count = await_receipts(&receipts);
        for (size_t i = 0; i < count; i++) {
            cr_assert(receipts[i].committed && receipts[i].owner == &owners[seen++]);
        }
        cr_assert_geq(ask("SELECT count(*) FROM requests"), (int64_t)seen);
    }
    append("a", NEW_YEAR, NULL);
    cr_expect_eq(ledger_close(ledger, &error), STATUS_OK);
    cr_expect_eq(ask("SELECT count(*) FROM requests"), 2001);
    cr_expect(ask("SELECT journal_mode = 'wal' FROM pragma_journal_mode"));
    struct stat details;
    cr_expect(stat(path.text, &details) == 0 && (details.st_mode & 0777) == 0600);
}

Test(ledger, reports_sum_by_tenant_over_whole_days) {
    cr_assert_eq(open_ledger(), STATUS_OK);
    commit("b", NEW_YEAR - 0.001);
    commit("b", NEW_YEAR);
    cr_assert_eq(ledger_close(ledger, &error), STATUS_OK);
    cr_assert_eq(open_ledger(), STATUS_OK);
    commit("b", NEW_YEAR + 86399);
    commit("a' OR 1", NEW_YEAR + 86400);
    expect_report((UsageQuery){0}, "\"a' OR 1\",1,10,4,2,1,0,0,0,0 \"b\",3,30,12,6,3,0,0,0,0 ");
    expect_report((UsageQuery){.tenant = "a' OR 1"}, "\"a' OR 1\",1,10,4,2,1,0,0,0,0 ");
    expect_report((UsageQuery){.until = "2025-12-31"}, "\"b\",1,10,4,2,1,0,0,0,0 ");
    expect_report((UsageQuery){NULL, "2026-01-01", "2026-01-01", NULL},
                  "\"b\",2,20,8,4,2,0,0,0,0 ");
    expect_report((UsageQuery){"b", "2026-01-02", NULL, NULL}, "");
    cr_expect(ask("SELECT min(time) = '2025-12-31T23:59:59.999Z' FROM requests"));
    ledger_close(ledger, &error);

    static const char *const dates[] = {"2026-02-30",    "2026-1-2", "01/02/2026",
                                        "2026-01-01T00", "",         "2027-01-01"};
    for (size_t i = 0; i < COUNT_OF(dates); i++) {
        UsageQuery query = {NULL, dates[i], "2026-12-31", NULL};
        cr_expect_eq(report(query, 100, NULL), STATUS_INVALID);
        cr_expect(strstr(error.message, "since: "), "%s", error.message);
    }
}

Test(ledger, a_report_has_a_most_rows_however_many_prices_each_row_sums) {
    cr_assert_eq(open_ledger(), STATUS_OK);
    for (int i = 0; i < 30; i++) {
        char id[16];
        snprintf(id, sizeof id, "%d", i);
        // A hundred million million tokens at the greatest price pass 64 bits many times over.
        LedgerRow row = {id,
                         NEW_YEAR + i % 3 * 86400,
                         "a",
                         "k",
                         "m",
                         {100000000000000, 0, 0, 0},
                         OUTCOME_COMPLETED,
                         "",
                         "",
                         {1000000000000000 - i, 0, 0}};
        ledger_append(ledger, &row, NULL);
    }
    cr_assert_eq(ledger_close(ledger, &error), STATUS_OK);
    AUTO_FREE Bytes lines = {0};
    cr_expect_eq(report((UsageQuery){.group_by = "day"}, 2, &lines), STATUS_TOO_LARGE);
    cr_assert_eq(report((UsageQuery){.group_by = "month"}, 1, &lines), STATUS_OK);
    cr_expect_str_eq(lines.data,
                     "30,3000000000000000,0,0,30,0,0,0,\"2026-01\",2999999999999956500 ");
}

static void limit_file_size(rlim_t size) {
    signal(SIGXFSZ, SIG_IGN);
    cr_assert_eq(setrlimit(RLIMIT_FSIZE, &(struct rlimit){size, RLIM_INFINITY}), 0);
}

Test(ledger, a_full_disk_loses_nothing_and_heals) {
    cr_assert_eq(open_ledger(), STATUS_OK);
    limit_file_size(200000);
    int acknowledged = 0;
    while (commit("a", NEW_YEAR)) {
        acknowledged++;
    }
    cr_assert_gt(acknowledged, 0);
    cr_expect(ledger_is_failing(ledger));
    cr_expect_not(commit("a", NEW_YEAR));
    cr_expect_eq(ask("SELECT count(*) FROM requests"), acknowledged);

    limit_file_size(RLIM_INFINITY);
    while (ledger_is_failing(ledger)) {
        usleep(10000);
    }
    cr_expect_eq(ask("SELECT count(*) FROM requests WHERE outcome = 'completed'"), acknowledged);
    cr_expect_eq(ask("SELECT count(*) FROM requests WHERE outcome = 'failed'"), 2);
    cr_expect_eq(ask("SELECT requests FROM days"), acknowledged + 2);
    cr_expect_eq(ask("SELECT tokens FROM budgets"), acknowledged * 12);

    limit_file_size(0);
    cr_expect_not(commit("a", NEW_YEAR));
    cr_expect_eq(ledger_close(ledger, &error), STATUS_SYSTEM);
    limit_file_size(RLIM_INFINITY);
    cr_expect_eq(ask("SELECT count(*) FROM requests"), acknowledged + 2);
}

Test(ledger, a_row_that_is_written_again_as_failed_leaves_the_sums) {
    cr_assert_eq(open_ledger(), STATUS_OK);
    commit("a", NEW_YEAR);
    LedgerRow row = {"twice",         NEW_YEAR,          "a", "k", "m",
                     {100, 50, 7, 0}, OUTCOME_COMPLETED, "",  "",  {5, 5, 5}};
    ledger_append(ledger, &row, NULL);
    row.outcome = OUTCOME_FAILED;
    ledger_append(ledger, &row, NULL);
    cr_assert_eq(ledger_close(ledger, &error), STATUS_OK);
    expect_report((UsageQuery){0}, "\"a\",2,10,4,2,1,0,0,1,0 ");
    cr_expect_eq(ask("SELECT tokens FROM budgets"), 12);
}

static void write_first_version(void) {
    sqlite3 *database = NULL;
    cr_assert_eq(sqlite3_open(path.text, &database), SQLITE_OK);
    char *statements = memory_format(
        "PRAGMA synchronous = OFF; %s PRAGMA application_id = 0x50676461; PRAGMA user_version = 1;"
        "WITH n(i) AS (SELECT 0 UNION SELECT i + 1 FROM n WHERE i < 399) INSERT INTO requests "
        "SELECT i, date('2025-01-01', i || ' days'), 'a', 'k', 'm', 10, 4, 2, "
        "iif(i < 100, 'failed', 'completed') FROM n; DELETE FROM requests WHERE time < "
        "'2025-01-11'; PRAGMA journal_mode = WAL",
        ledger_schema_first);
    cr_assert_eq(ledger_file_run(database, statements, &error), STATUS_OK, "%s", error.message);
    free(statements);
    sqlite3_close(database);
}

// The system kills the child at the first write that would take a file past `size`.
static bool survives_upgrade(rlim_t size) {
    pid_t child = fork();
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){size, size});
        signal(SIGXFSZ, SIG_DFL);
        sqlite3 *database = NULL;
        _exit(ledger_file_open_to_write(path.text, &quiet, &database, &error));
    }
    int ending = 0;
    cr_assert_eq(waitpid(child, &ending, 0), child);
    cr_assert(ending == 0 || (WIFSIGNALED(ending) && WTERMSIG(ending) == SIGXFSZ));
    return ending == 0;
}

Test(ledger, an_upgrade_that_is_killed_at_any_write_loses_nothing) {
    static const UsageQuery query = {.group_by = "key,model,outcome"};
    static const char sums[] = "\"a\",300,3000,1200,600,300,0,0,0,\"k\",\"m\",\"completed\",0 "
                               "\"a\",90,900,360,180,0,0,0,90,\"k\",\"m\",\"failed\",0 "
                               "\"a\",10,100,40,20,0,0,0,0,\"unknown\",\"unknown\",\"unknown\",0 ";
    write_first_version();
    int kills = 0;
    for (rlim_t size = 32768; !survives_upgrade(size); size += 4096) {
        kills++;
        expect_report(query, sums);
        cr_assert_eq(ask("PRAGMA user_version"), 1);
    }
    cr_expect_gt(kills, 0);
    expect_report(query, sums);
    cr_expect_eq(ask("PRAGMA user_version"), LEDGER_VERSION);
}

static void expect_refusal(Status status, const char *words) {
    cr_expect_eq(open_ledger(), status);
    cr_expect(strstr(error.message, words), "%s", error.message);
    cr_expect_eq(report((UsageQuery){0}, 100, NULL), status);
    cr_expect(strstr(error.message, words), "%s", error.message);
}

Test(ledger, other_files_are_refused_and_left_alone) {
    scratch_write("usage.db", "These are notes, which are no database at all.\n");
    expect_refusal(STATUS_SYSTEM, "usage.db: file is not a database");
    remove(path.text);

    ask("CREATE TABLE invoices (sum)");
    expect_refusal(STATUS_INVALID, "not a Pagoda ledger");
    cr_expect_eq(ask("SELECT count(*) FROM sqlite_master"), 1);
    remove(path.text);

    cr_assert_eq(open_ledger(), STATUS_OK);
    ledger_close(ledger, &error);
    ask("PRAGMA user_version = 99");
    expect_refusal(STATUS_UNSUPPORTED, "version 99 needs a newer Pagoda");
    cr_expect_eq(ask("PRAGMA user_version"), 99);
}
