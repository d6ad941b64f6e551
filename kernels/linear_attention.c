#include "kernels/linear_attention.h"

int32_t linear_run_width(const LinearShape *shape, LinearInput input) {
    return linear_size(shape, input) * (input <= LINEAR_KEY ? 1 : linear_group_heads(shape));
}

int32_t linear_arrange(LinearLayout *layout, const LinearInput *inputs, int32_t count,
                       bool by_group) {
    const LinearShape *shape = &layout->shape;
    int32_t group_width = 0;
    for (int32_t i = 0; i < count; i++) {
        group_width += linear_run_width(shape, inputs[i]);
    }
    int32_t first = 0;
    int32_t channel = 0;
    for (int32_t i = 0; i < count; i++) {
        int32_t run = linear_run_width(shape, inputs[i]);
        layout->places[inputs[i]] = (LinearPlace){first, by_group ? group_width : run, channel,
                                                  linear_size(shape, inputs[i])};
        first += by_group ? run : shape->groups * run;
        channel += inputs[i] <= LINEAR_VALUE ? shape->groups * run : 0;
    }
    return shape->groups * group_width;
}
