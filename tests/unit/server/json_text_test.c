#include "server/base/json_text.h"

#include <criterion/criterion.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

TestSuite(json_text, .timeout = 60);

static void expect_read_back(float number, float expected) {
    Bytes text = {0};
    json_text_float(&text, number);
    json_t *parsed = json_loads(text.data, JSON_DECODE_ANY, NULL);
    if (!json_is_real(parsed) || (float)json_real_value(parsed) != expected ||
        text.length > JSON_TEXT_FLOAT_BYTES) {
        cr_assert_fail("%a is written as %s", (double)number, text.data);
    }
    json_decref(parsed);
    bytes_free(&text);
}

Test(json_text, a_float_is_read_back_as_itself) {
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 30011) {
        float number;
        memcpy(&number, &(uint32_t){(uint32_t)bits}, sizeof number);
        expect_read_back(number, isnan(number) ? -FLT_MAX : number);
    }
    for (int power = -6; power <= 10; power++) {
        float edge = powf(10, (float)power);
        float near[] = {nextafterf(edge, 0), edge, -nextafterf(edge, INFINITY)};
        for (size_t i = 0; i < 3; i++) {
            expect_read_back(near[i], near[i]);
        }
    }
    expect_read_back(INFINITY, FLT_MAX);
}
