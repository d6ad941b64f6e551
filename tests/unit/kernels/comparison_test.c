// The comparison that every other test here relies on.
#include <math.h>

#include "tests/unit/kernels/rig.h"

Test(comparison, fails_on_nan_and_infinity) {
    float good[] = {1, 2, 3};
    float bad[] = {NAN, INFINITY, -INFINITY, 2.1f};
    cr_expect_eq(numbers_compare((Numbers){good, 3}, (Numbers){good, 3}, 0).count, 0);
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        float spoiled[] = {1, bad[i], 3};
        Mismatch mismatch = numbers_compare((Numbers){spoiled, 3}, (Numbers){good, 3}, 0.01f);
        cr_expect(mismatch.count == 1 && mismatch.first == 1);
        cr_expect_eq(numbers_compare((Numbers){good, 3}, (Numbers){spoiled, 3}, 0.01f).count, 1);
    }
    cr_expect_eq(numbers_compare((Numbers){bad, 3}, (Numbers){bad, 3}, 0.01f).count, 3);
}
