// pagoda price list | set | remove
#include "config/base/memory.h"
#include "server/commands/editing.h"
#include "server/tenants/listing.h"
#include "server/tenants/tenants_store.h"

static Status run_list(Invocation *invocation, Error *error) {
    EditArguments given = {0};
    TRY(command_read(&command_price_list, invocation, &given, NULL, error));
    AUTO(tenants_free) TenantsFile file = {0};
    TRY(tenants_store_read(given.location, &file, error));
    json_auto_t *prices = listing_of_prices(&file);
    json_auto_t *fields = json_pack("[ssss]", "model", "input", "cached", "output");
    editing_print(&given, prices, fields);
    return STATUS_OK;
}

static Status run_set(Invocation *invocation, Error *error) {
    AUTO(editing_free) EditArguments given = {.edit = {EDIT_SET_PRICE, .begins = true}};
    return editing_run(&command_price_set, invocation, &given, &given.edit.model, error);
}

static Status run_remove(Invocation *invocation, Error *error) {
    AUTO(editing_free) EditArguments given = {.edit.kind = EDIT_REMOVE_PRICE};
    return editing_run(&command_price_remove, invocation, &given, &given.edit.model, error);
}

// clang-format off
#define PRICE(flag, words) \
    {flag, .placeholder = "AMOUNT", EDITING_FIELD(editing_parse_number), .help = words}

static const Option list_options[] = {EDITING_TENANTS, EDITING_FORMAT};
static const Option set_options[] = {
    EDITING_TENANTS,
    PRICE("--input", "For a million prompt tokens. A new price needs it."),
    PRICE("--cached", "For a million that were cached. Until it is set, the same."),
    PRICE("--output", "For a million output tokens. Until it is set, 0."),
};
static const Option remove_options[] = {EDITING_TENANTS};

const Command command_price_list = {
    "price list", "--tenants FILE [flags]", "List the models' prices",
    &(const OptionTable){list_options, COUNT_OF(list_options)}, run_list};
const Command command_price_set = {
    "price set", "MODEL --tenants FILE [flags]", "Change a model's prices, for requests from now on",
    &(const OptionTable){set_options, COUNT_OF(set_options)}, run_set};
const Command command_price_remove = {
    "price remove", "MODEL --tenants FILE", "Make a model free",
    &(const OptionTable){remove_options, COUNT_OF(remove_options)}, run_remove};
// clang-format on
