// Paged attention for every decode, in one launch, with long contexts split among teams of warps
// (split-KV). Each warp streams its share of one KV head through a pipeline of its own, so no warp
// waits for another, but for the one that has the other half of a large head.
//
// Shapes: queries [rows][query_heads][head_size], and blocks of paged KV -> as the queries
// Source: PagedAttention (Kwon et al., 2023, arXiv:2309.06180), Flash-Decoding (Dao et al., 2023).
#include "kernels/cuda/attention/flash_attention.cuh"

namespace {

constexpr int TILES = 3; // Of keys, and as many of values, in a warp's shared memory.

template <Format FORMAT, int HEAD>
__device__ void write_partial(const AttentionArguments &job, const DecodeSpan &span,
                              WarpAttention<FORMAT, HEAD> &warp) {
    int shift = (span.partial - span.sequence.first_row) * job.query_heads();
    warp.finish(job, [&](int side, int pair, float low, float high) {
        warp.write_partial(job, warp.places[side] + shift, job.kv.head_size, side, pair,
                           {low, high});
    });
}

// A warp's shared memory. Keys and values of 16 bits are multiplied where they land. In FP8 they
// land in stages of half the size, and are widened one group at a time.
template <Format FORMAT, int HEAD, bool IS_FP8>
struct DecodePipeline {
    using Tile = KvTile<FORMAT, HEAD, ATTENTION_KEY_GROUP, true>;
    static constexpr int STAGES = IS_FP8 ? 2 * (TILES - 1) : TILES;
    uint32_t memory;

    __device__ Tile tile(int group, KvPart part) const {
        return {{memory + ((IS_FP8 ? 0 : group % STAGES * 2) + part) * Tile::BYTES}};
    }
    __device__ uint32_t codes(int group, KvPart part) const {
        return memory + (4 + group % STAGES * 2 + part) * Tile::BYTES / 2;
    }
    __device__ void load(const KvLayer &kv, int group, KvPart part, KvGroup source) const {
        if constexpr (IS_FP8) {
            source.copy_fp8<HEAD, true>(kv, codes(group, part));
        } else {
            tile(group, part).load_group(0, kv, source);
        }
    }
};

template <Format FORMAT, int HEAD, bool IS_FP8>
__device__ void attend_span(const AttentionArguments &job, const DecodeSpan &span, int kv_head,
                            int first_query, DecodePipeline<FORMAT, HEAD, IS_FP8> pipeline) {
    constexpr int STAGES = pipeline.STAGES;
    const AttentionSequence &sequence = span.sequence;
    KeyRange visible = {job.first_visible(sequence.length - 1), sequence.length};
    int first = max(span.first_group, visible.first / ATTENTION_KEY_GROUP);

    WarpAttention<FORMAT, HEAD> warp;
    warp.locate(job, sequence, kv_head, first_query);

    // Groups load in order, and each looks up the next one's block.
    int block = job.block(sequence, first * ATTENTION_KEY_GROUP);
    auto load = [&](int group) {
        int key = group * ATTENTION_KEY_GROUP;
        if (group < span.end_group) {
            // Only the newest tokens were written in this step.
            if (key + ATTENTION_KEY_GROUP + job.plan.fresh_keys >= sequence.length) {
                for (KvPart part : {KEYS, VALUES}) {
                    KvGroup(job.kv, block, part, kv_head, key, visible).prefetch(job.kv);
                }
                pdl_wait();
            }
#pragma unroll
            for (KvPart part : {KEYS, VALUES}) {
                pipeline.load(job.kv, group, part, {job.kv, block, part, kv_head, key, visible});
            }
            block = job.block(sequence, key + ATTENTION_KEY_GROUP);
        }
        cp_async_commit();
    };
#pragma unroll 1
    for (int group = first; group < first + STAGES; group++) {
        load(group);
    }
    pdl_wait();
    warp.load_queries(job);
    // A window that the device has moved on may have left a span with no keys.
    warp.begin(job, first == visible.first / ATTENTION_KEY_GROUP && first < span.end_group);
    for (int group = first; group < span.end_group; group++) {
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        int key = group * ATTENTION_KEY_GROUP;
        if constexpr (IS_FP8) {
#pragma unroll
            for (KvPart part : {KEYS, VALUES}) {
                pipeline.tile(group, part)
                    .widen_group(0, job.kv, {job.kv, block, part, kv_head, key, visible},
                                 __cvta_shared_to_generic(pipeline.codes(group, part)));
            }
            __syncwarp();
        }
        warp.template absorb<ATTENTION_KEY_GROUP, HEAD == ATTENTION_WARP_HEAD ? 2 : 0>(
            job, key, pipeline.tile(group, KEYS), pipeline.tile(group, VALUES));
        __syncwarp();
        load(group + STAGES);
    }
    if (span.partial == ATTENTION_NO_PARTIAL) {
        warp.write_outputs(job);
    } else {
        write_partial(job, span, warp);
    }
}

// Two blocks share a multiprocessor. At a head size of 128, they leave room for two of the merge's.
template <Format FORMAT, int HEAD, bool IS_FP8>
__global__ void __maxnreg__(HEAD == 64    ? 128
                            : HEAD == 128 ? 200
                                          : 255)
    paged_attention_decode(const __grid_constant__ AttentionArguments job) {
    extern __shared__ __align__(128) char memory[];
    pdl_launch_dependents();
    int warp = threadIdx.x / WARP;
    int worker = blockIdx.x * job.shape.block_warps + warp;
    int team = worker / job.shape.team_warps;
    int member = worker % job.shape.team_warps;
    if (team >= job.shape.teams) {
        return;
    }
    using Own = DecodePipeline<FORMAT, HEAD, IS_FP8>;
    Own pipeline = {shared_address(memory) + warp * TILES * 2 * Own::Tile::BYTES};
    int end = job.plan.team_starts[team + 1];
    for (int index = job.plan.team_starts[team]; index < end; index++) {
        DecodeSpan span = job.plan.spans[index];
        attend_span(job, span, member % job.kv.heads,
                    member / job.kv.heads * ATTENTION_WARP_QUERIES, pipeline);
    }
}

template <Format FORMAT, int HEAD, bool IS_FP8>
struct DecodeKernel {
    static constexpr AttentionKernel function = paged_attention_decode<FORMAT, HEAD, IS_FP8>;
};

} // namespace

void launch_paged_attention_decode(Gpu *gpu, const Attention *attention, void *output) {
    AttentionArguments job(gpu, attention, output);
    const AttentionShape &shape = job.shape;
    int group_bytes = ATTENTION_KEY_GROUP * warp_head(shape.padded_head_size) * sizeof(uint16_t);
    launch(gpu, choose_kernel<DecodeKernel, ATTENTION_WARP_HEAD>(job),
           {dim3(DIVIDE_UP(shape.teams * shape.team_warps, shape.block_warps)),
            shape.block_warps * WARP, shape.block_warps * TILES * 2 * group_bytes},
           job);
    launch_merge_split_kv(gpu, job);
}
