// What the two shaders of linear attention share. linear_attention.h has its arithmetic.
ARGUMENTS(LinearArguments);

const int LINEAR_KDA = 1, LINEAR_MAMBA2 = 2;

// Number `index` of an input that is not convolved.
float placed_at(ShaderPlace place, int row, int index) {
    return product_at(a.steps, row, place.first + index / place.run * place.stride + index % place.run);
}
