#include "config/money.h"

#include <math.h>
#include <string.h>

enum {
    MILLION = 1000000,
    DECIMALS = 12,
    MOST_WHOLE_DIGITS = 26, // So that no sum of digits overflows.
};

// Division rounds to the nearest double, as reading the decimal did.
bool money_is_amount(double number) {
    return number >= 0 && number <= MONEY_MOST_AMOUNT &&
           (double)money_millionths(number) / MILLION == number;
}

int64_t money_millionths(double amount) {
    return llround(amount * MILLION);
}

Money money_of_amount(double amount) {
    return (Money)money_millionths(amount) * MILLION;
}

double money_to_double(Money money) {
    return (double)money / MILLION / MILLION;
}

Money money_for_tokens(Price price, int64_t prompt, int64_t cached, int64_t output) {
    return ((Money)prompt - cached) * price.input + (Money)cached * price.cached +
           (Money)output * price.output;
}

MoneyText money_format(Money money) {
    MoneyText result = {0};
    char *start = result.text + sizeof result.text - 1;
    Money rest = money < 0 ? -money : money;
    for (int place = -DECIMALS; rest > 0 || place <= 0; place++, rest /= 10) {
        if (place == 0 && *start != '\0') {
            *--start = '.';
        }
        if (place >= 0 || rest % 10 != 0 || *start != '\0') {
            *--start = (char)('0' + rest % 10);
        }
    }
    if (money < 0) {
        *--start = '-';
    }
    memmove(result.text, start, strlen(start) + 1);
    return result;
}

Money money_parse(const char *text) {
    static const char digits[] = "0123456789";
    if (text == NULL) {
        return 0;
    }
    bool is_negative = text[0] == '-';
    text += is_negative;
    size_t whole = strspn(text, digits);
    const char *fraction = text + whole + (text[whole] == '.');
    size_t decimals = strspn(fraction, digits);
    if (whole > MOST_WHOLE_DIGITS || decimals > DECIMALS || fraction[decimals] != '\0') {
        return 0;
    }
    Money money = 0;
    for (size_t i = 0; i < whole; i++) {
        money = 10 * money + (text[i] - '0');
    }
    for (size_t i = 0; i < DECIMALS; i++) {
        money = 10 * money + (i < decimals ? fraction[i] - '0' : 0);
    }
    return is_negative ? -money : money;
}
