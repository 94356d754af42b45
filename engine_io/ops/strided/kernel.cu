// A copy between two strided views of one shape. It includes no headers, since NVRTC comes with none.
//
// A block moves one tile: a box over the first three axes, whose sides are powers of two. It reads the tile's words in
// the order of the source's memory and writes them in the order of the target's, so neighbouring threads touch
// neighbouring words on both sides. Each bit of a word's number stands for a fixed step, which tiling.py works out.

typedef long long i64;
typedef unsigned int u32;

enum { THREAD_BITS = 8, THREADS = 1 << THREAD_BITS, WORD_BITS = 12, TILE_BYTES = 16384, MOST_AXES = 33 };

struct Step {
    i64 offset;  // in words
    u32 slot;    // in shared memory
    u32 place;   // the three coordinates within the tile, lowest bits first, with a clear guard bit above each
};

struct Axis {
    i64 extent, dst_stride, src_stride;
    u32 tiles;  // how many tiles cover the axis
    u32 bits;   // a tile spans 2**bits of it
};

struct Copy {
    void* dst;
    const void* src;
    u32 word_bytes, rank;
    Step writing[WORD_BITS], reading[WORD_BITS];
    Axis axes[MOST_AXES];
};

struct alignas(16) Word16 {
    i64 low, high;
};

struct Tile {
    i64 dst, src;  // the offsets of its first word
    u32 last;      // the place of its last word, which at an edge is short of the whole box
    u32 guards;    // the top one is for the steps that a small box has no use for

    // A coordinate past the last one borrows from its guard bit.
    __device__ bool holds(u32 place) const { return (((last | guards) - place) & guards) == guards; }
};

__device__ inline Tile find_tile(const Copy& copy) {
    Tile tile = {0, 0, 0, 1u << 31};
    u32 rest = blockIdx.x, shift = 0;
    for (u32 a = 0; a < copy.rank; a++) {
        const Axis& axis = copy.axes[a];
        i64 start = (i64)(rest % axis.tiles) << axis.bits;
        rest /= axis.tiles;
        tile.dst += start * axis.dst_stride;
        tile.src += start * axis.src_stride;
        if (a < 3) {
            i64 left = axis.extent - start, side = 1 << axis.bits;
            tile.last |= (u32)((left < side ? left : side) - 1) << shift;
            tile.guards |= (u32)side << shift;
            shift += axis.bits + 1;
        }
    }
    return tile;
}

// `from`, moved on by the step of each bit that is set in `number`.
__device__ inline Step advance(Step from, const Step* steps, u32 number) {
#pragma unroll
    for (u32 bit = 0; bit < THREAD_BITS; bit++)
        if (number >> bit & 1)
            from = {from.offset + steps[bit].offset, from.slot + steps[bit].slot, from.place + steps[bit].place};
    return from;
}

template <typename Word>
__device__ inline void move_tile(const Copy& copy, const Tile& tile, Step reader, Step writer, Word* shared) {
    const u32 turns = (sizeof(Word) << WORD_BITS < TILE_BYTES ? 1 << WORD_BITS : TILE_BYTES / sizeof(Word)) / THREADS;
    Word held[turns];  // every load is issued before the first is waited for
#pragma unroll
    for (u32 turn = 0; turn < turns; turn++) {
        Step at = advance(reader, copy.reading + THREAD_BITS, turn);
        if (tile.holds(at.place)) held[turn] = ((const Word*)copy.src)[at.offset];
    }
#pragma unroll
    for (u32 turn = 0; turn < turns; turn++) {
        Step at = advance(reader, copy.reading + THREAD_BITS, turn);
        if (tile.holds(at.place)) shared[at.slot] = held[turn];
    }
    __syncthreads();
#pragma unroll
    for (u32 turn = 0; turn < turns; turn++) {
        Step at = advance(writer, copy.writing + THREAD_BITS, turn);
        if (tile.holds(at.place)) ((Word*)copy.dst)[at.offset] = shared[at.slot];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) strided_copy(const Copy copy) {
    __shared__ Word16 shared[(TILE_BYTES + TILE_BYTES / 32) / sizeof(Word16)];
    const Tile tile = find_tile(copy);
    const Step reader = advance({tile.src, 0, 0}, copy.reading, threadIdx.x);
    const Step writer = advance({tile.dst, 0, 0}, copy.writing, threadIdx.x);
    switch (copy.word_bytes) {
        case 1: return move_tile(copy, tile, reader, writer, (unsigned char*)shared);
        case 2: return move_tile(copy, tile, reader, writer, (unsigned short*)shared);
        case 4: return move_tile(copy, tile, reader, writer, (u32*)shared);
        case 8: return move_tile(copy, tile, reader, writer, (i64*)shared);
        case 16: return move_tile(copy, tile, reader, writer, shared);
    }
}
