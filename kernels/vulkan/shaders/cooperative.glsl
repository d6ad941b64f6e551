// Cooperative matrices of the activations' format, with sums in float32. A shader that has them is
// compiled once for each format, with COOPERATIVE_F16 or COOPERATIVE_BF16.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require

#ifdef COOPERATIVE_BF16
#extension GL_EXT_bfloat16 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int16 : require
#define Half bfloat16_t
uint pack_halves(vec2 pair) {
    return packUint2x16(bfloat16BitsToUintEXT(bf16vec2(pair)));
}
#else
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#define Half float16_t
uint pack_halves(vec2 pair) {
    return packFloat2x16(f16vec2(pair));
}
#endif

#define MatrixA coopmat<Half, gl_ScopeSubgroup, MMA_M, MMA_K, gl_MatrixUseA>
#define MatrixB coopmat<Half, gl_ScopeSubgroup, MMA_K, MMA_N, gl_MatrixUseB>
#define MatrixC coopmat<float, gl_ScopeSubgroup, MMA_M, MMA_N, gl_MatrixUseAccumulator>
#define BY_ROW gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMN gl_CooperativeMatrixLayoutColumnMajor
