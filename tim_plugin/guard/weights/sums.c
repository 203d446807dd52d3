/* The sums of sums.py for a stack of matrices in the host's memory, which it reads once. All wrap modulo 2^32. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { BF16, FP16, FP32 };
enum { SAMPLES = 8, SAMPLE_STRIDE = 7919 };
/* A thread takes about so many elements at a time, and enough rows that adding up their columns costs little. */
enum { TASK_ELEMENTS = 1 << 16, TASK_ROWS = 64 };
/* The bits of 2^15, below which nothing overflows in float16, and of infinity. */
enum { FP16_OVERFLOW = 0x47000000, INFINITE = 0x7f800000 };

typedef struct {
    int64_t height, width, own, row_blocks, column_blocks, segments, dtypes;
    int64_t rest[]; /* each dtype, then the height of each segment */
} ChecksumLayout;

INLINE float as_float(uint32_t word) { float value; memcpy(&value, &word, 4); return value; }
INLINE uint32_t as_word(float value) { uint32_t word; memcpy(&word, &value, 4); return word; }

/* As float32 bits. float16's infinities and NaNs come out as numbers above FP16_OVERFLOW. */
INLINE uint32_t load(const void *row, int64_t at, int own) {
    if (own == FP32) return ((const uint32_t *)row)[at];
    uint32_t half = ((const uint16_t *)row)[at];
    if (own == BF16) return half << 16;
    /* Of the two ways to read it, as a normal number and as a subnormal one, the smaller is right. */
    int32_t normal = ((half & 0x7fff) << 13) + ((127 - 15) << 23);
    int32_t subnormal = as_word(as_float(normal + (1 << 23)) - 0x1p-14f);
    return (half & 0x8000) << 16 | (subnormal < normal ? subnormal : normal);
}

INLINE uint32_t to_bf16(uint32_t word) { return (word + 0x7fff + (word >> 16 & 1)) & 0xffff0000; }

/* Adding 1.5 * 2^13 times the value's power of two leaves it the bits that float16 has. */
INLINE uint32_t to_fp16(uint32_t word) {
    int32_t power = word & INFINITE, least = (127 - 14) << 23;
    float shift = as_float((uint32_t)(power > least ? power : least) + (13 << 23) + (1 << 22));
    return (word & 0x80000000) | as_word(as_float(word) + shift - shift);
}

INLINE uint32_t hash(uint32_t word) {
    uint32_t bits = (uint32_t)((int32_t)word >> 16) + (word << 16);
    return bits * (2 * bits + 1);
}

/* For each dtype whose bit is in `wanted`, adds the hashes to that dtype's columns and sets their sum. Returns the
   largest power of two among what was converted. */
INLINE int32_t add_row(const void *restrict row, int64_t width, int own, int wanted, uint32_t *restrict bf16,
                       uint32_t *restrict fp16, uint32_t *restrict fp32, uint32_t *sums) {
    uint32_t of_bf16 = 0, of_fp16 = 0, of_fp32 = 0, each;
    int32_t largest = 0;
    for (int64_t at = 0; at < width; at++) {
        uint32_t word = load(row, at, own);
        int32_t size = word & INFINITE;
        if (own == FP16 || wanted != 1 << own) largest = size > largest ? size : largest;
        if (wanted >> BF16 & 1) each = hash(own == BF16 ? word : to_bf16(word)), bf16[at] += each, of_bf16 += each;
        /* Rounding leaves the lower half of a bfloat16 at zero, which the compiler cannot know. */
        uint32_t half = own == FP16 ? word : to_fp16(word) & (own == BF16 ? 0xffff0000 : ~0u);
        if (wanted >> FP16 & 1) each = hash(half), fp16[at] += each, of_fp16 += each;
        if (wanted >> FP32 & 1) each = hash(word), fp32[at] += each, of_fp32 += each;
    }
    sums[BF16] = of_bf16, sums[FP16] = of_fp16, sums[FP32] = of_fp32;
    return largest;
}

/* A loop of its own for each choice of dtypes that is in use, which the compiler can vectorise. */
static __attribute__((noinline)) int32_t add_any_row(const void *row, int64_t width, int own, int wanted,
                                                     uint32_t **columns, uint32_t *sums) {
#define LOOP(OWN, WANTED)               \
    if (own == OWN && wanted == WANTED) \
    return add_row(row, width, OWN, WANTED, columns[BF16], columns[FP16], columns[FP32], sums)
    LOOP(BF16, 1); LOOP(BF16, 3); LOOP(FP16, 2); LOOP(FP16, 3);
    LOOP(FP32, 1); LOOP(FP32, 2); LOOP(FP32, 4); LOOP(FP32, 5); LOOP(FP32, 6); LOOP(FP32, 7);
    return INFINITE;
}

/* Rows `top` to `end` of one matrix. `words` and `columns` start at zero. Returns the largest power converted. */
static int32_t add_rows(const ChecksumLayout *layout, const char *matrix, int64_t row_bytes, int64_t top, int64_t end,
                        uint32_t *words, uint32_t *columns) {
    int64_t span = 2 + layout->row_blocks + layout->column_blocks + layout->segments, width = layout->width;
    int64_t block_height = layout->height / layout->row_blocks, block_width = width / layout->column_blocks;
    const int64_t *heights = layout->rest + layout->dtypes;
    int64_t segment = 0, segment_end = heights[0];
    uint32_t *lines[3] = {0}, sums[3] = {0};
    int32_t largest = 0, wanted = 0;
    for (int64_t index = 0; index < layout->dtypes; index++) {
        wanted |= 1 << layout->rest[index];
        lines[layout->rest[index]] = columns + index * width;
    }
    for (int64_t row = top; row < end; row++) {
        int32_t size = add_any_row(matrix + row * row_bytes, width, layout->own, wanted, lines, sums);
        largest = size > largest ? size : largest;
        while (row >= segment_end) segment_end += heights[++segment];
        for (int64_t index = 0; index < layout->dtypes; index++) {
            uint32_t *ours = words + index * span, sum = sums[layout->rest[index]];
            ours[0] += sum * (uint32_t)row;
            ours[2 + row / block_height] += sum;
            ours[span - layout->segments + segment] += sum;
        }
    }
    for (int64_t index = 0; index < layout->dtypes; index++)
        for (int64_t block = 0; block < layout->column_blocks; block++) {
            uint32_t sum = 0, moment = 0;
            for (int64_t column = block * block_width; column < (block + 1) * block_width; column++) {
                sum += columns[index * width + column];
                moment += columns[index * width + column] * (uint32_t)column;
            }
            words[index * span + 1] += moment;
            words[index * span + 2 + layout->row_blocks + block] = sum;
        }
    return largest;
}

/* Adds each matrix's words to `out`. Returns 0 if they are not to be used: memory ran out, it has no loop for
   these dtypes, or it would have had to round a NaN or an overflow, whose bits are torch's to choose. */
int tim_sums(const ChecksumLayout *layout, const char *stack, int64_t count, int64_t matrix_bytes, int64_t row_bytes,
             uint32_t *out, int64_t threads) {
    int64_t sums = layout->dtypes * (2 + layout->row_blocks + layout->column_blocks + layout->segments);
    int64_t rows = TASK_ELEMENTS / layout->width > TASK_ROWS ? TASK_ELEMENTS / layout->width : TASK_ROWS;
    int64_t slabs = (layout->height + rows - 1) / rows, scratch_bytes = 4 * (layout->dtypes * layout->width + sums);
    int is_good = 1, is_large = count * layout->height * layout->width > TASK_ELEMENTS;
#pragma omp parallel num_threads(threads) if (is_large) reduction(& : is_good)
    {
        uint32_t *columns = malloc(scratch_bytes);
#pragma omp for schedule(guided)
        for (int64_t task = 0; task < count * slabs; task++) {
            if (!columns) { is_good = 0; continue; }
            int64_t matrix = task / slabs, top = task % slabs * rows;
            int64_t end = top + rows < layout->height ? top + rows : layout->height;
            uint32_t *words = columns + layout->dtypes * layout->width;
            memset(columns, 0, scratch_bytes);
            const char *values = stack + matrix * matrix_bytes;
            is_good &= add_rows(layout, values, row_bytes, top, end, words, columns) < FP16_OVERFLOW;
            for (int64_t at = 0; at < sums; at++) {
#pragma omp atomic
                out[matrix * (sums + SAMPLES) + at] += words[at];
            }
        }
        free(columns);
    }
    for (int64_t matrix = 0; matrix < count; matrix++)
        for (int64_t index = 0; index < SAMPLES; index++) {
            int64_t place = 2 * index + 1, row = place * layout->height / (2 * SAMPLES);
            const char *values = stack + matrix * matrix_bytes + row * row_bytes;
            uint32_t word = load(values, place * SAMPLE_STRIDE % layout->width, layout->own);
            is_good &= (word & 0x7fffffff) <= INFINITE;
            out[matrix * (sums + SAMPLES) + sums + index] = to_bf16(word);
        }
    return is_good;
}
