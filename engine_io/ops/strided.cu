// A copy between two strided views of one shape. It includes no headers, since NVRTC comes with none.
//
// A block moves one tile, which is a box over the first three axes. It reads the tile in the order of the source's
// memory and writes it in the order of the target's, so neighbouring threads touch neighbouring words on both sides.

typedef long long i64;
typedef unsigned int u32;

enum { THREADS = 256, TILE_BYTES = 16384, MOST_WORDS = 4096, MOST_AXES = 33 };

struct Axis {
    i64 extent, dst_stride, src_stride;  // strides count words
    u32 tiles;                           // how many tiles cover the axis
    u32 bits;                            // a tile spans 2**bits of it
    u32 dst_shift, src_shift;            // where those bits lie in a word's number within the tile, in each order
};

struct Copy {
    void* dst;
    const void* src;
    u32 word_bytes, rank;
    Axis axes[MOST_AXES];
};

struct alignas(16) Word16 {
    i64 low, high;
};

struct Tile {
    i64 dst, src;  // the offsets of its first word
    u32 spans[3];  // less than 2**bits at an edge
};

struct Place {
    i64 offset;
    u32 slot;
    bool inside;
};

__device__ inline Tile find_tile(const Copy& copy) {
    Tile tile = {};
    u32 rest = blockIdx.x;
#pragma unroll
    for (u32 a = 0; a < 3; a++) {
        const Axis& axis = copy.axes[a];
        i64 start = (i64)(rest % axis.tiles) << axis.bits, left = axis.extent - start;
        rest /= axis.tiles;
        tile.dst += start * axis.dst_stride;
        tile.src += start * axis.src_stride;
        tile.spans[a] = left < (1 << axis.bits) ? (u32)left : 1u << axis.bits;
    }
    for (u32 a = 3; a < copy.rank; a++) {
        const Axis& axis = copy.axes[a];
        i64 at = rest % axis.tiles;
        rest /= axis.tiles;
        tile.dst += at * axis.dst_stride;
        tile.src += at * axis.src_stride;
    }
    return tile;
}

// Where a tile's word number `n` lies, counting in the target's order or in the source's.
template <bool IN_DST>
__device__ inline Place find_word(const Copy& copy, const Tile& tile, u32 n) {
    Place place = {IN_DST ? tile.dst : tile.src, 0, !(n >> (copy.axes[2].dst_shift + copy.axes[2].bits))};
#pragma unroll
    for (u32 a = 0; a < 3; a++) {
        const Axis& axis = copy.axes[a];
        u32 at = n >> (IN_DST ? axis.dst_shift : axis.src_shift) & ((1u << axis.bits) - 1);
        place.offset += at * (IN_DST ? axis.dst_stride : axis.src_stride);
        place.slot |= at << axis.dst_shift;
        place.inside &= at < tile.spans[a];
    }
    place.slot += place.slot >> (copy.axes[0].bits > 5 ? copy.axes[0].bits : 5);  // spreads a column over the banks
    return place;
}

template <typename Word>
__device__ inline void move_tile(const Copy& copy, void* shared) {
    const u32 words = sizeof(Word) * MOST_WORDS < TILE_BYTES ? MOST_WORDS : TILE_BYTES / sizeof(Word);
    const Tile tile = find_tile(copy);
    Word held[words / THREADS];  // every load is issued before the first is waited for
#pragma unroll
    for (u32 k = 0; k < words / THREADS; k++) {
        Place from = find_word<false>(copy, tile, k * THREADS + threadIdx.x);
        if (from.inside) held[k] = ((const Word*)copy.src)[from.offset];
    }
#pragma unroll
    for (u32 k = 0; k < words / THREADS; k++) {
        Place from = find_word<false>(copy, tile, k * THREADS + threadIdx.x);
        if (from.inside) ((Word*)shared)[from.slot] = held[k];
    }
    __syncthreads();
#pragma unroll
    for (u32 k = 0; k < words / THREADS; k++) {
        Place to = find_word<true>(copy, tile, k * THREADS + threadIdx.x);
        if (to.inside) ((Word*)copy.dst)[to.offset] = ((Word*)shared)[to.slot];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) strided_copy(const Copy copy) {
    __shared__ Word16 shared[(TILE_BYTES + TILE_BYTES / 32) / sizeof(Word16)];
    switch (copy.word_bytes) {
        case 1: return move_tile<unsigned char>(copy, shared);
        case 2: return move_tile<unsigned short>(copy, shared);
        case 4: return move_tile<u32>(copy, shared);
        case 8: return move_tile<i64>(copy, shared);
        case 16: return move_tile<Word16>(copy, shared);
    }
}
