// Flash attention's online softmax over paged KV, which the decode, prefill and MLA kernels share.
//
// A warp owns 16 queries that share a KV head, so GQA reads each key once. In the tensor cores'
// layout a thread holds two of them, lane / 4 and eight past it, and of each eight columns the pair
// at 2 * (lane % 4). FORMAT is that of the arithmetic: the KV format, or float16 for FP8 and for
// float32, of which it keeps as many bits as the tensor cores' own float32 mode. HEAD is the head
// size, padded with zeros. Of a head that is halved, a warp has one half, and treats it as a head.
//
// Shapes: queries [16][HEAD], keys and values [TOKENS][HEAD] -> outputs [16][HEAD]
// Source: FlashAttention-2 (Dao, 2023, arXiv:2307.08691).
#pragma once

#include "kernels/cuda/arch/mma.cuh"
#include "kernels/cuda/attention/paged_kv.cuh"

constexpr int SEES_ALL = INT32_MAX / 2; // As a lookahead.

struct AttentionArguments {
    KvLayer kv;
    AttentionPlan plan;
    AttentionShape shape;
    const int32_t *blocks;
    const uint4 *queries;
    const uint4 *gates;       // Or null.
    const float *sinks;       // Or null.
    const GpuRow *rows_ahead; // The step's rows if any sees ahead in this layer, or else null.
    uint32_t *output;         // Pairs of activations.
    float *partial_outputs;
    float *partial_weights;
    Format format;
    int window;
    int lookahead; // Keys past its own that a query sees.
    // In heads, between those of the output that merge_split_kv writes.
    int row_stride;
    int head_stride = 1;
    float scale; // Times log2(e), since the exponentials are in base 2.

    AttentionArguments(const Gpu *gpu, const Attention *attention, void *output_rows)
        : AttentionArguments(gpu, attention, gpu->base.limits.attention[attention->layer],
                             output_rows) {
    }

    AttentionArguments(const Gpu *gpu, const Attention *attention, const AttentionSpec &spec,
                       void *output_rows)
        : kv(gpu, spec), plan(gpu->step.attention[gpu->layer_plans[attention->layer]]),
          shape(*gpu_attention_shape(gpu, attention->layer)), blocks(gpu->step.blocks[spec.group]),
          queries(static_cast<const uint4 *>(view_address(attention->queries))),
          gates(static_cast<const uint4 *>(view_address(attention->gates))),
          sinks(floats_of(attention->sinks)),
          rows_ahead(attention->sees_ahead && gpu->step.has_rows_ahead ? gpu->step.rows : nullptr),
          output(static_cast<uint32_t *>(output_rows)), partial_outputs(gpu->partial_outputs),
          partial_weights(gpu->partial_weights), format(gpu->base.activation_format),
          window(spec.window > 0 ? spec.window : INT32_MAX),
          lookahead(attention->is_bidirectional ? SEES_ALL : 0),
          row_stride(spec.query_heads << kv.halving), scale(attention->scale * float(M_LOG2E)) {
    }

    __device__ int query_heads() const {
        return kv.heads * shape.group_size;
    }

    __device__ int ahead(int row) const {
        return rows_ahead != nullptr ? rows_ahead[row].place.ahead : 0;
    }

    // Of the last key that a sequence's query sees, but for those `ahead`. A query past its last
    // stands for the last.
    __device__ int position(const AttentionSequence &sequence, int query) const {
        int row = min(query / shape.group_size + lookahead, sequence.row_count - 1);
        return sequence.length - sequence.row_count + row;
    }

    __device__ int first_visible(int position) const {
        return max(0, position - window + 1);
    }

    // The block that holds `key`, or the last one.
    __device__ int block(const AttentionSequence &sequence, int key) const {
        return blocks[sequence.first_block + (min(key, sequence.length - 1) >> kv.block_shift)];
    }
};

// In merge_split_kv.cu. Joins the results of the decodes that were cut.
void launch_merge_split_kv(Gpu *gpu, const AttentionArguments &job);

using AttentionKernel = void (*)(AttentionArguments);

// Picks Kernel<FORMAT, HEAD, whether KV is FP8>::function for the layer.
template <template <Format, int, bool> class Kernel, int HEAD = BACKEND_MAX_HEAD_SIZE>
auto choose_kernel(const AttentionArguments &job) {
    if constexpr (HEAD > 64) {
        if (job.shape.padded_head_size < HEAD) {
            return choose_kernel<Kernel, HEAD / 2>(job);
        }
    }
    if (job.kv.format == FORMAT_FP8) {
        return Kernel<FORMAT_F16, HEAD, true>::function;
    }
    return job.kv.format == FORMAT_BF16 ? Kernel<FORMAT_BF16, HEAD, false>::function
                                        : Kernel<FORMAT_F16, HEAD, false>::function;
}

// The keys that some query of a tile or a span sees.
struct KeyRange {
    int first;
    int end;

    __device__ bool holds(int key) const {
        return unsigned(key - first) < unsigned(end - first);
    }
};

template <bool MAY_SEE_AHEAD = false>
__device__ KeyRange visible_keys(const AttentionArguments &job, const PrefillTile &tile) {
    const AttentionSequence &sequence = tile.sequence;
    int last_row =
        sequence.first_row + sequence.row_count - 1 - (sequence.length - tile.visible_end);
    int ahead = MAY_SEE_AHEAD ? job.ahead(last_row) : 0;
    return {job.first_visible(job.position(sequence, tile.first_query)),
            min(tile.visible_end + job.lookahead + ahead, sequence.length)};
}

// One KV head's keys or values, for a group of tokens.
struct KvGroup {
    size_t index; // In the layer.
    int first_key;
    KeyRange visible;

    __device__ KvGroup(const KvLayer &kv, int block, KvPart part, int head, int key, KeyRange seen)
        : index(kv.index(block, part, head, key)), first_key(key), visible(seen) {
    }

    // One warp brings the group as far as the L2 cache, which sees what is written later.
    __device__ void prefetch(const KvLayer &kv) const {
        int number_bytes = kv.format == FORMAT_FP8 ? 1 : kv.format == FORMAT_F32 ? 4 : 2;
        for (int offset = 128 * (threadIdx.x % WARP);
             offset < ATTENTION_KEY_GROUP * kv.head_size * number_bytes; offset += 128 * WARP) {
            asm volatile("prefetch.global.L2 [%0];" ::"l"(kv.base + index * number_bytes + offset));
        }
    }

    // One warp starts to copy a group in FP8 to shared memory, as it is.
    template <int HEAD, bool IS_READ_ONCE = false>
    __device__ void copy_fp8(const KvLayer &kv, uint32_t target) const {
#pragma unroll
        for (int first = 0; first < ATTENTION_KEY_GROUP * HEAD; first += 16 * WARP) {
            int offset = first + 16 * (threadIdx.x % WARP);
            cp_async<IS_READ_ONCE>(target + offset, kv.base + index + offset,
                                   offset < ATTENTION_KEY_GROUP * kv.head_size);
        }
    }
};

// The keys or values of TOKENS tokens in shared memory. One warp fills a group, from `token` on.
template <Format FORMAT, int HEAD, int TOKENS, bool IS_READ_ONCE = false>
struct KvTile : SharedTile<TOKENS, HEAD> {
    // Calls move(address in the tile, index in the group, is_live) for each chunk. What no query
    // sees must become zeros, so that whatever else the block holds is never used.
    template <typename Move>
    __device__ void move_group(int token, const KvLayer &kv, KvGroup group, Move move) const {
        constexpr int CHUNKS = HEAD / 8;
        constexpr int ROWS_AT_ONCE = WARP / CHUNKS;
        int chunk = threadIdx.x % CHUNKS;
        int first_row = threadIdx.x % WARP / CHUNKS;
        KeyRange live = 8 * chunk < kv.head_size ? group.visible : KeyRange{};
#pragma unroll
        for (int i = 0; i < ATTENTION_KEY_GROUP / ROWS_AT_ONCE; i++) {
            int row = first_row + i * ROWS_AT_ONCE;
            move(this->address(row, chunk) + token * 128, row * kv.head_size + 8 * chunk,
                 live.holds(group.first_key + row));
        }
    }

    // Starts the copy of 16-bit numbers.
    __device__ void copy_group(int token, const KvLayer &kv, KvGroup group) const {
        const char *numbers = kv.base + 2 * group.index;
        move_group(token, kv, group, [&](uint32_t target, int index, bool is_live) {
            cp_async<IS_READ_ONCE>(target, numbers + 2 * index, is_live);
        });
    }

    // From FP8, in the pool or in a copy.
    __device__ void widen_group(int token, const KvLayer &kv, KvGroup group,
                                const void *codes) const {
        move_group(token, kv, group, [&](uint32_t target, int index, bool is_live) {
            uint2 eight = is_live ? static_cast<const uint2 *>(codes)[index / 8] : uint2{};
            *static_cast<uint4 *>(__cvta_shared_to_generic(target)) = widen_fp8(eight);
        });
    }

    // From 16 bits or 32. Only a copy is left unfinished.
    __device__ void load_group(int token, const KvLayer &kv, KvGroup group) const {
        if (FORMAT == FORMAT_BF16 || kv.format == FORMAT) {
            return copy_group(token, kv, group);
        }
        move_group(token, kv, group, [&](uint32_t target, int index, bool is_live) {
            for (int i = 0; i < 8; i += 4) {
                float4 four =
                    is_live ? load_four(FORMAT_F32, kv.base, group.index + index + i) : float4{};
                store_four(FORMAT, __cvta_shared_to_generic(target), i, four);
            }
        });
    }
};

// The dimensions that a warp has of a head that is padded to `head`.
__host__ __device__ constexpr int warp_head(int head) {
    return MIN(head, int(ATTENTION_WARP_HEAD));
}

// Two of a block's first WARPS, whose indexes differ in the bit APART, each add the other's scores
// to their own. They use the named barriers from 1 to WARPS.
template <int WARPS, int APART = 1, int COUNT>
__device__ void join_halves(float (&scores)[COUNT]) {
    __shared__ float given[WARPS][COUNT][WARP];
    int warp = threadIdx.x / WARP;
    auto meet = [&] {
        asm volatile("bar.sync %0, %1;" ::"r"(1 + (warp & ~APART)), "n"(2 * WARP) : "memory");
    };
    meet();
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        given[warp][i][threadIdx.x % WARP] = scores[i];
    }
    meet();
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        scores[i] += given[warp ^ APART][i][threadIdx.x % WARP];
    }
}

// A warp's queries, and their softmax over the keys seen so far. In each array of floats, entry i
// belongs to the thread's query i / 2 % 2 and to column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
template <Format FORMAT, int HEAD>
struct WarpAttention {
    uint4 chunks[2][HEAD / 32]; // The queries, as they were loaded.
    float sinks[2];
    uint32_t queries[HEAD / 16][4];
    float outputs[HEAD / 2];
    float maxima[2];
    float totals[2]; // This thread's part, until `finish_total`.
    int positions[2];
    int places[2]; // row * query_heads + head, or -1 for a query past the sequence's last.

    __device__ void locate(const AttentionArguments &job, const AttentionSequence &sequence,
                           int kv_head, int first_query) {
        int lane = threadIdx.x % WARP;
        int group_size = job.shape.group_size;
#pragma unroll
        for (int side = 0; side < 2; side++) {
            int query = first_query + lane / 4 + 8 * side;
            int row = query / group_size;
            int whole = (kv_head >> job.kv.halving) * group_size + query % group_size;
            int head = whole << job.kv.halving | (kv_head & job.kv.halving);
            bool is_live = row < sequence.row_count;
            places[side] = is_live ? (sequence.first_row + row) * job.query_heads() + head : -1;
            positions[side] = job.position(sequence, query);
        }
    }

    // Calls visit(side, i, index, is_live) for the thread's 16-byte chunk of each 32 dimensions.
    template <typename Visit>
    __device__ void for_each_chunk(const AttentionArguments &job, Visit visit) const {
#pragma unroll
        for (int side = 0; side < 2; side++) {
#pragma unroll
            for (int i = 0; i < HEAD / 32; i++) {
                int chunk = 4 * i + threadIdx.x % 4;
                visit(side, i, size_t(places[side]) * (job.kv.head_size / 8) + chunk,
                      places[side] >= 0 && 8 * chunk < job.kv.head_size);
            }
        }
    }

    // Nothing waits for these until `begin`.
    __device__ void load_queries(const AttentionArguments &job) {
        for_each_chunk(job, [&](int side, int i, size_t index, bool is_live) {
            chunks[side][i] = is_live ? job.queries[index] : uint4{};
        });
#pragma unroll
        for (int side = 0; side < 2 && job.sinks != nullptr; side++) {
            sinks[side] = job.sinks[max(places[side], 0) % job.query_heads() >> job.kv.halving];
        }
    }

    __device__ void begin(const AttentionArguments &job, bool is_first = true) {
        for_each_chunk(job, [&](int side, int i, size_t, bool) {
            uint4 pairs = transpose(chunks[side][i]);
            queries[2 * i][side] = pairs.x;
            queries[2 * i][2 + side] = pairs.y;
            queries[2 * i + 1][side] = pairs.z;
            queries[2 * i + 1][2 + side] = pairs.w;
        });
        reset(job.format);
        if (is_first) {
            absorb_sinks(job);
        }
    }

    // As `begin`, but the queries go to the warp's rows of a tile in shared memory.
    template <int ROWS>
    __device__ void begin_in(const AttentionArguments &job, SharedTile<ROWS, HEAD> tile) {
        auto convert = [&](uint32_t pair) {
            float2 two = unpack_pair(job.format, pair);
            return job.format == FORMAT ? pair : pack_pair(FORMAT, two.x, two.y);
        };
        for_each_chunk(job, [&](int side, int i, size_t, bool) {
            uint4 eight = chunks[side][i];
            uint32_t address =
                tile.address(threadIdx.x % WARP / 4 + 8 * side, 4 * i + threadIdx.x % 4);
            *static_cast<uint4 *>(__cvta_shared_to_generic(address)) = {
                convert(eight.x), convert(eight.y), convert(eight.z), convert(eight.w)};
        });
        reset(FORMAT);
        absorb_sinks(job);
    }

    // A sink is the first key, so of a sequence's spans only the first counts it.
    __device__ void absorb_sinks(const AttentionArguments &job) {
#pragma unroll
        for (int side = 0; side < 2 && job.sinks != nullptr; side++) {
            maxima[side] = __fdividef(sinks[side] * float(M_LOG2E), job.scale);
            totals[side] = threadIdx.x % 4 == 0;
        }
    }

    // Once the queries are loaded, in `format`.
    __device__ void reset(Format format) {
        maxima[0] = maxima[1] = -INFINITY;
        totals[0] = totals[1] = 0;
        if (format != FORMAT) {
#pragma unroll
            for (int i = 0; i < HEAD / 4; i++) {
                float2 pair = unpack_pair(format, queries[i / 4][i % 4]);
                queries[i / 4][i % 4] = pack_pair(FORMAT, pair.x, pair.y);
            }
        }
#pragma unroll
        for (float &output : outputs) {
            output = 0;
        }
    }

    // Each query sees the keys of its window, and those `ahead` of its own.
    template <int COUNT>
    __device__ void hide(const AttentionArguments &job, int first_key, int2 ahead,
                         float (&scores)[COUNT]) const {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            int key = first_key + 2 * (threadIdx.x % 4) + 8 * (i / 4) + i % 2;
            int more = i / 2 % 2 == 0 ? ahead.x : ahead.y;
            bool is_visible =
                unsigned(positions[i / 2 % 2] + more - key) < unsigned(job.window) + more;
            scores[i] = is_visible ? scores[i] : -INFINITY;
        }
    }

    // Read only where keys are hidden, so that it holds no registers in between.
    __device__ int2 find_ahead(const AttentionArguments &job) const {
        if (job.rows_ahead == nullptr) {
            return {};
        }
        return {job.ahead(max(places[0], 0) / job.query_heads()),
                job.ahead(max(places[1], 0) / job.query_heads())};
    }

    // Turns the scores of the keys from `first_key` on into weights, and gives the factors by which
    // the outputs so far must shrink.
    template <bool MAY_SEE_AHEAD = false, int COUNT>
    __device__ float2 online_softmax(const AttentionArguments &job, int first_key,
                                     float (&scores)[COUNT]) {
        bool is_hidden =
            first_key + 2 * COUNT - 1 > positions[0] || first_key < job.first_visible(positions[1]);
        if (is_hidden) {
            hide(job, first_key, MAY_SEE_AHEAD ? find_ahead(job) : int2{}, scores);
        }
        float shrink[2];
#pragma unroll
        for (int side = 0; side < 2; side++) {
            float best = maxima[side];
#pragma unroll
            for (int i = 2 * side; i < COUNT; i += 4) {
                best = fmaxf(best, fmaxf(scores[i], scores[i + 1]));
            }
            best = warp_reduce(best, Max(), 4);
            // Keys that the query does not see must leave every bit as it was, and no sum may
            // depend on which products the compiler fuses.
            float finite_best = best == -INFINITY ? 0 : best;
            float offset = __fmul_rn(finite_best, job.scale);
            shrink[side] = fast_exp2((maxima[side] - finite_best) * job.scale);
            maxima[side] = best;
            float total = __fmul_rn(totals[side], shrink[side]);
#pragma unroll
            for (int i = 2 * side; i < COUNT; i += 4) {
                scores[i] = fast_exp2(fmaf(scores[i], job.scale, -offset));
                scores[i + 1] = fast_exp2(fmaf(scores[i + 1], job.scale, -offset));
                total += scores[i] + scores[i + 1];
            }
            totals[side] = total;
        }
        return {shrink[0], shrink[1]};
    }

    __device__ void scale_outputs(float2 factors) {
#pragma unroll
        for (int i = 0; i < HEAD / 2; i++) {
            outputs[i] *= i / 2 % 2 == 0 ? factors.x : factors.y;
        }
    }

    // Takes in the first TOKENS of a tile, by the warp-wide tensor-core instructions that every
    // supported GPU has. HALVED_WARPS are the block's if the heads may be halved, or else 0.
    template <int TOKENS, int HALVED_WARPS, bool MAY_SEE_AHEAD = false, typename Tile>
    __device__ void absorb(const AttentionArguments &job, int first_key, Tile keys, Tile values) {
        float scores[TOKENS / 2] = {};
#pragma unroll
        for (int depth = 0; depth < HEAD / 16; depth++) {
#pragma unroll
            for (int token = 0; token < TOKENS; token += 16) {
                warp_mma<FORMAT, false>(&scores[token / 2], queries[depth], keys, token,
                                        16 * depth);
            }
        }
        if constexpr (HALVED_WARPS > 0) {
            if (job.kv.halving) {
                join_halves<HALVED_WARPS>(scores);
            }
        }
        scale_outputs(online_softmax<MAY_SEE_AHEAD>(job, first_key, scores));
#pragma unroll
        for (int token = 0; token < TOKENS; token += 16) {
            uint32_t weights[4];
            pack_operand<FORMAT>(&scores[token / 2], weights);
#pragma unroll
            for (int depth = 0; depth < HEAD / 16; depth++) {
                warp_mma<FORMAT, true>(&outputs[8 * depth], weights, values, token, 16 * depth);
            }
        }
    }

    // Gives the factor that normalises a query's outputs.
    __device__ float finish_total(int side) {
        totals[side] = warp_reduce(totals[side], Add(), 4);
        return totals[side] > 0 ? 1 / totals[side] : 0;
    }

    // Normalises the outputs, and calls store(side, pair index, low, high) for each live pair.
    template <typename Store>
    __device__ void finish(const AttentionArguments &job, Store store) {
#pragma unroll
        for (int side = 0; side < 2; side++) {
            float factor = finish_total(side);
#pragma unroll
            for (int chunk = 0; chunk < HEAD / 8; chunk++) {
                if (places[side] >= 0 && 8 * chunk < job.kv.head_size) {
                    const float *pair = &outputs[4 * chunk + 2 * side];
                    store(side, 4 * chunk + threadIdx.x % 4, pair[0] * factor, pair[1] * factor);
                }
            }
        }
    }

    // From `finish`, for a head of `size` among the partial results.
    __device__ void write_partial(const AttentionArguments &job, size_t place, int size, int side,
                                  int pair, float2 values) const {
        reinterpret_cast<float2 *>(job.partial_outputs + place * size)[pair] = values;
        if (pair == 0) {
            job.partial_weights[place] = maxima[side] * job.scale + log2f(totals[side]);
        }
    }

    __device__ void apply_gates(const AttentionArguments &job) {
        for_each_chunk(job, [&](int side, int i, size_t index, bool is_live) {
            uint4 eight = transpose(is_live ? job.gates[index] : uint4{});
            const uint32_t pairs[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
            for (int chunk = 0; chunk < 4; chunk++) {
                float2 gates = unpack_pair(job.format, pairs[chunk]);
                outputs[16 * i + 4 * chunk + 2 * side] *= gates.x;
                outputs[16 * i + 4 * chunk + 2 * side + 1] *= gates.y;
            }
        });
    }

    __device__ void write_outputs(const AttentionArguments &job) {
        float factors[] = {finish_total(0), finish_total(1)};
        if (job.gates != nullptr) {
            apply_gates(job);
        }
        for_each_chunk(job, [&](int side, int i, size_t index, bool is_live) {
            auto pair = [&](int chunk) {
                const float *two = &outputs[16 * i + 4 * chunk + 2 * side];
                return pack_pair(job.format, two[0] * factors[side], two[1] * factors[side]);
            };
            uint4 eight = transpose({pair(0), pair(1), pair(2), pair(3)});
            if (is_live) {
                reinterpret_cast<uint4 *>(job.output)[index] = eight;
            }
        });
    }
};
