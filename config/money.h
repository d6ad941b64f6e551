// Prices and costs, in whatever currency the operator means. Nothing here rounds.
#pragma once

#include <stdbool.h>
#include <stdint.h>

// In 10^-12 of the currency: what one token costs at the least price.
__extension__ typedef __int128 Money;

// In millionths of the currency, for a million tokens. `(Price){0}` is free.
typedef struct {
    int64_t input;
    int64_t cached;
    int64_t output;
} Price;

// An amount, as people write prices and budgets, is at most this and has at most six decimals. Its
// 15 digits come through a double whole.
#define MONEY_MOST_AMOUNT 1e9

bool money_is_amount(double number);
int64_t money_millionths(double amount);
Money money_of_amount(double amount);
// The nearest, for a gauge.
double money_to_double(Money money);

// `prompt` includes the cached tokens.
Money money_for_tokens(Price price, int64_t prompt, int64_t cached, int64_t output);

typedef struct {
    char text[48];
} MoneyText;

// A decimal with no exponent and no needless zero: "0", "12.5", "0.000000000001".
MoneyText money_format(Money money);
// Reads that form back. Any other text, and NULL, gives 0.
Money money_parse(const char *text);
