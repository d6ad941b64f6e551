#include "config/money.h"

#include <criterion/criterion.h>
#include <stdio.h>
#include <stdlib.h>

#include "config/base/date.h"
#include "config/base/memory.h"

TestSuite(money, .timeout = 60);

Test(money, a_decimal_comes_back_as_it_was_written) {
    static const char *const texts[] = {"0",
                                        "10",
                                        "0.5",
                                        "100.001",
                                        "0.000000000001",
                                        "-0.25",
                                        "12345678901234567890.123456789012"};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        MoneyText again = money_format(money_parse(texts[i]));
        cr_expect_str_eq(again.text, texts[i]);
    }
    cr_expect(money_parse("1.5") == 1500000000000);
    cr_expect(money_parse("1e3") == 0 && money_parse("999999999999999999999999999") == 0);
}

Test(money, six_decimals_come_through_a_double_whole_and_a_seventh_is_refused) {
    for (long long millionths = 1; millionths < 1000000000000000;
         millionths += millionths / 999 + 1) {
        char text[32];
        snprintf(text, sizeof text, "%lld.%06lld", millionths / 1000000, millionths % 1000000);
        double amount = strtod(text, NULL);
        cr_assert(money_is_amount(amount) && money_millionths(amount) == millionths, "%s", text);
        cr_assert(money_of_amount(amount) == money_parse(text), "%s", text);
    }
    cr_expect_not(money_is_amount(0.1234567) || money_is_amount(-1) || money_is_amount(1e9 + 1));
}

Test(money, an_expiry_is_read_in_its_zone) {
    static const char *const same[] = {"2027-06-01", "2027-06-01T00:00:00Z",
                                       "2027-06-01T02:00:00.250+02:00", "2027-05-31 19:00:00-0500"};
    for (size_t i = 0; i < COUNT_OF(same); i++) {
        double seconds = 0;
        cr_expect(date_parse_time(same[i], &seconds) && seconds == 1811808000, "%s", same[i]);
    }
}
