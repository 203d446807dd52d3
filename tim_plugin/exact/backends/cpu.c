/* Batch-invariant CPU kernels. Threads and tiles divide the outputs, never a sum, so the operations behind one
 * output are the same whatever surrounds it. Built with -ffp-contract=off: every fused multiply-add is written out. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#define FMA _mm512_fmadd_ps
#define WIDEN(p) _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)(p)))
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14
#define ODD 1, 3, 5, 7, 9, 11, 13, 15
#define FMA _mm256_fmadd_ps
#define WIDEN(p) _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(p)))
#else
#define LANES 4
#define EVEN 0, 2, 4, 6
#define ODD 1, 3, 5, 7
#define FMA(a, b, c) ((a) * (b) + (c))
#define WIDEN(p) __builtin_convertvector(*(const halves *)(p), words)
#endif

#ifdef __clang__
#define PICK(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define PICK(a, b, lanes) __builtin_shuffle(a, b, (ints){lanes})
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))
/* Less work than this does not pay for waking a thread. */
#define WORTH_THREADS 32768

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(2)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2)));

/* A type is named by its size in bytes. */
enum { BF16 = 2, F32 = 4 };

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ints mask, vec yes, vec no) { return (vec)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE ints first_lanes(i64 count) { return ((ints){EVEN} >> 1) < (int32_t)MIN(count, LANES); }
static void *allocate(i64 bytes) { return aligned_alloc(64, (bytes / 64 + 1) * 64); }

/* A row's tail is padded with zeros and takes the same vector instructions as its body. */
static __attribute__((noinline)) vec load_tail(const char *from, i64 bytes, int type) {
    vec padded = {0};
    memcpy(&padded, from, bytes);
    return type == F32 ? padded : (vec)((words)WIDEN(&padded) << 16);
}

INLINE vec load(const char *base, i64 index, i64 count, int type) {
    const char *from = base + index * type;
    if (count < LANES) return load_tail(from, count * type, type);
    return type == F32 ? (vec) * (const words *)from : (vec)((words)WIDEN(from) << 16);
}

INLINE void store(char *base, i64 index, i64 count, int type, vec value) {
    char *to = base + index * type;
    if (type == F32) {
        if (count < LANES) memcpy(to, &value, count * F32);
        else *(vec *)to = value;
        return;
    }
    words bits = (words)choose(value == value, value, splat(NAN));
    halves rounded = __builtin_convertvector((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, halves);
    if (count < LANES) memcpy(to, &rounded, count * BF16);
    else *(halves *)to = rounded;
}

INLINE float total(vec v) {
    UNROLL for (int width = LANES; width > 1; width /= 2) v = PICK(v, v, EVEN) + PICK(v, v, ODD);
    return v[0];
}

/* Lane i of the result is the sum of v[i]. */
INLINE vec totals(vec *v) {
    UNROLL for (int round = 1; round <= __builtin_ctz(LANES); round++)
        UNROLL for (int i = 0; i < LANES >> round; i++)
            v[i] = PICK(v[2 * i], v[2 * i + 1], EVEN) + PICK(v[2 * i], v[2 * i + 1], ODD);
    return v[0];
}

static void transpose(vec *square) {
    vec v[LANES], next[LANES];
    UNROLL for (int i = 0; i < LANES; i++) v[i] = square[i];
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[i] = PICK(v[2 * i], v[2 * i + 1], EVEN);
            next[i + LANES / 2] = PICK(v[2 * i], v[2 * i + 1], ODD);
        }
        UNROLL for (int i = 0; i < LANES; i++) v[i] = next[i];
    }
    UNROLL for (int i = 0; i < LANES; i++) square[i] = v[i];
}

/* exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, where the series is exact in float32 after its 7th power. */
INLINE vec exponential(vec x) {
    const float shift = 12582912.0f; /* 1.5 * 2^23: adding it rounds to an integer, left in the low bits */
    vec shifted = FMA(x, splat(1.44269504f), splat(shift)), n = shifted - shift;
    vec r = FMA(n, splat(-1.42860677e-6f), FMA(n, splat(-0.693145752f), x)), series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL for (int i = 0; i < 7; i++) series = FMA(series, r, splat(terms[i]));
    vec result = series * (vec)(((words)shifted + 127) << 23);
    return choose(x < -87.0f, splat(0), choose(x > 88.3f, splat(INFINITY), result));
}

/* cap * tanh(x / cap). Near 0, where the exponential's form cancels, tanh is its series. */
INLINE vec capped(vec x, float cap) {
    x /= cap;
    vec square = x * x, series = splat(62.0f / 2835);
    const float terms[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
    UNROLL for (int i = 0; i < 4; i++) series = FMA(series, square, splat(terms[i]));
    return cap * choose(square < 0.09f, x * series, 1 - 2 / (1 + exponential(2 * x)));
}

/* ---- Matrix product ----
 * Lanes hold tokens and a weight is broadcast, so the weights are read as they lie, with no packed copy to go stale.
 * Each output is one chain over k. A word is a float, or two bf16 where the processor multiplies such pairs. */

#define ROWS (LANES == 16 ? 8 : 6)    /* outputs in registers: ROWS features by VECTORS * LANES tokens */
#define VECTORS (LANES == 16 ? 3 : 2)
#define TILE (VECTORS * LANES)
#define BLOCK 48                      /* features in a task */
#define CHUNK 192                     /* tokens in a task */

#ifdef __AVX512BF16__
#define PAIRED(type) ((type) == BF16)
#define STEP(paired, a, b, c) ((paired) ? _mm512_dpbf16_ps(c, (__m512bh)(a), (__m512bh)(b)) : FMA(a, b, c))
#else
#define PAIRED(type) 0
#define STEP(paired, a, b, c) FMA(a, b, c)
#endif

/* LANES words of a row of k elements, from word `at`. */
INLINE vec load_words(const char *row, i64 at, i64 k, int type) {
    if (!PAIRED(type)) return load(row, at, k - at, type);
    return k - 2 * at < 2 * LANES ? load_tail(row + 4 * at, (k - 2 * at) * BF16, F32) : load(row, at, LANES, F32);
}

/* [tokens, k] becomes [depth, vectors] of tokens. */
static void pack_tokens(const char *x, i64 tokens, i64 k, i64 depth, int type, vec *packed) {
    i64 vectors = CEIL(tokens, LANES);
    for (i64 v = 0; v < vectors; v++)
        for (i64 at = 0; at < depth; at += LANES) {
            vec square[LANES];
            for (i64 i = 0, token = v * LANES; i < LANES; i++, token++)
                square[i] = token < tokens ? load_words(x + token * k * type, at, k, type) : splat(0);
            transpose(square);
            for (i64 i = 0; i < MIN(LANES, depth - at); i++) packed[(at + i) * vectors + v] = square[i];
        }
}

/* [features, k] becomes [BLOCK, pitch] words. */
static void pack_rows(const char *w, i64 features, i64 k, i64 depth, i64 pitch, int type, float *packed) {
    memset(packed + features * pitch, 0, (BLOCK - features) * pitch * 4);
    for (i64 row = 0; row < features; row++)
        for (i64 at = 0; at < depth; at += LANES)
            *(vec *)(packed + row * pitch + at) = load_words(w + row * k * type, at, k, type);
}

/* `features` columns of [k, n] become [depth, BLOCK] words. */
static void pack_columns(const char *w, i64 features, i64 n, i64 k, i64 depth, int type, float *packed) {
    memset(packed, 0, features < BLOCK ? depth * BLOCK * 4 : 0);
    for (i64 at = 0; at < depth; at++) {
        i64 row = PAIRED(type) ? 2 * at : at;
        for (i64 column = 0; column < features; column += LANES) {
            __builtin_prefetch(w + ((row + 16) * n + column) * type);
            __builtin_prefetch(w + ((row + 17) * n + column) * type);
            words word = (words)load(w, row * n + column, features - column, type);
            if (PAIRED(type)) word >>= 16;
            if (PAIRED(type) && row + 1 < k) word |= (words)load(w, (row + 1) * n + column, features - column, type);
            *(words *)(packed + at * BLOCK + column) = word;
        }
    }
}

INLINE void chains(const float *w, i64 pitch, i64 stride, const vec *x, i64 depth, int vectors, int paired,
                   const char *ahead, i64 pace, vec (*sums)[BLOCK], i64 row) {
    vec sum[ROWS][VECTORS] = {0};
    for (i64 at = 0; at < depth; at++, w += stride, x += vectors, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        UNROLL for (int r = 0; r < ROWS; r++) {
            vec weight = (vec)(*(const uint32_t *)(w + r * pitch) + (words){0});
            UNROLL for (int v = 0; v < vectors; v++) sum[r][v] = STEP(paired, x[v], weight, sum[r][v]);
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < vectors; v++) sums[v][row + r] = sum[r][v];
}

typedef struct { i64 group, first, tokens, packed; } Chunk;

/* out[rows of group g] = x[those rows] @ w[g]^T + bias[g]. w is [groups, n, k], or if `transposed` [groups, k, n]. */
int tim_matmul(const char *x, const char *w, const char *bias, char *out, const i64 *offsets, i64 groups, i64 m,
               i64 n, i64 k, i64 transposed, i64 type, i64 out_type, i64 threads) {
    const int paired = PAIRED(type);
    const i64 depth = paired ? CEIL(k, 2) : k, blocks = CEIL(n, BLOCK), padded = (CEIL(depth, LANES) + 1) * LANES;
    Chunk *chunks = allocate((m / CHUNK + groups) * sizeof(Chunk));
    if (!chunks) return 1;
    i64 count = 0, size = 0;
    for (i64 group = 0; group < groups; group++)
        for (i64 first = offsets ? offsets[group] : 0, end = offsets ? offsets[group + 1] : m; first < end;
             first += CHUNK) {
            chunks[count] = (Chunk){group, first, MIN(CHUNK, end - first), size};
            size += CEIL(chunks[count].tokens, LANES) * depth;
            count++;
        }
    vec *packed = allocate(size * sizeof(vec));
    int failed = !packed;

#pragma omp parallel num_threads(threads) if (m * n * k > 64 * WORTH_THREADS) reduction(| : failed)
    if (packed) {
        float *scratch = allocate(BLOCK * padded * 4);
        failed |= !scratch;
#pragma omp for schedule(static, 1)
        for (i64 task = 0; task < count * (CHUNK / TILE); task++) {
            Chunk c = chunks[task % count];
            i64 at = task / count * TILE;
            if (at < c.tokens)
                pack_tokens(x + (c.first + at) * k * type, MIN(TILE, c.tokens - at), k, depth, type,
                            packed + c.packed + at / LANES * depth);
        }
#pragma omp for schedule(dynamic, 4)
        for (i64 task = 0; task < count * blocks; task++) {
            if (!scratch) continue;
            Chunk c = chunks[task / blocks];
            i64 feature = task % blocks * BLOCK, features = MIN(BLOCK, n - feature), pitch = depth, stride = 1;
            const char *source = w + (c.group * n * k + feature * (transposed ? 1 : k)) * type;
            const float *weights = scratch;
            if (transposed) {
                pack_columns(source, features, n, k, depth, type, scratch);
                pitch = 1, stride = BLOCK;
            } else if (features < BLOCK || depth * 4 != k * type) {
                pack_rows(source, features, k, depth, pitch = padded, type, scratch);
            } else {
                weights = (const float *)source;
            }
            for (i64 at = 0; at < c.tokens; at += TILE) {
                i64 tokens = MIN(TILE, c.tokens - at), vectors = CEIL(tokens, LANES);
                const vec *tile = packed + c.packed + at / LANES * depth;
                vec sums[VECTORS][BLOCK] __attribute__((aligned(64)));
                if (features < BLOCK) memset(sums, 0, sizeof sums);
                for (i64 row = 0; row < features; row += ROWS) {
                    /* Decoding is bound by memory, so the first tile fetches the next task's weights meanwhile. */
                    const char *ahead = source + (row + BLOCK) * k * type;
                    i64 pace = at ? 0 : transposed ? (n * type) << paired : ROWS * k * type / depth, pass = row / ROWS;
                    if (transposed)
                        ahead = source + (pass & paired) * n * type +
                                MIN(BLOCK * type + (pass >> paired) * 64, 2 * BLOCK * type - 1);
#define CHAINS(v, p) chains(weights + row * pitch, pitch, stride, tile, depth, v, p, ahead, pace, sums, row)
                    if (vectors == 1) paired ? CHAINS(1, 1) : CHAINS(1, 0);
                    else if (vectors == 2) paired ? CHAINS(2, 1) : CHAINS(2, 0);
                    else paired ? CHAINS(VECTORS, 1) : CHAINS(VECTORS, 0);
                }
                for (i64 v = 0; v < vectors; v++)
                    for (i64 row = 0; row < features; row += LANES) {
                        vec *square = sums[v] + row;
                        vec shift = bias ? load(bias, c.group * n + feature + row, features - row, type) : splat(0);
                        transpose(square);
                        for (i64 i = 0; i < MIN(LANES, tokens - v * LANES); i++)
                            store(out, (c.first + at + v * LANES + i) * n + feature + row, features - row, out_type,
                                  square[i] + shift);
                    }
            }
        }
        free(scratch);
    }
    free(packed);
    free(chunks);
    return failed;
}

/* out[g] = left[rows of group g]^T @ right[those rows]: the gradient of each expert's weight, [groups, n, k]. */
int tim_outer(const char *left, const char *right, char *out, const i64 *offsets, i64 groups, i64 n, i64 k, i64 type,
              i64 threads) {
    i64 most = 0;
    for (i64 group = 0; group < groups; group++) most = MAX(most, offsets[group + 1] - offsets[group]);
    char *columns = allocate(n * most * type);
    int failed = !columns;
    for (i64 group = 0; group < groups && !failed; group++, out += n * k * type) {
        const i64 first = offsets[group], rows = offsets[group + 1] - first;
        const char *source = left + first * n * type;
        for (i64 row = 0; row < rows; row += LANES)
            for (i64 column = 0; column < n; column += LANES) {
                vec square[LANES] = {0};
                for (i64 i = 0; i < MIN(LANES, rows - row); i++)
                    square[i] = load(source, (row + i) * n + column, n - column, type);
                transpose(square);
                for (i64 i = 0; i < MIN(LANES, n - column); i++)
                    store(columns, (column + i) * rows + row, rows - row, type, square[i]);
            }
        if (!rows) memset(out, 0, n * k * type);
        else failed = tim_matmul(columns, right + first * k * type, 0, out, 0, 1, n, k, rows, 1, type, type, threads);
    }
    free(columns);
    return failed;
}

/* ---- Attention ----
 * One query and head at a time, over that query's own list of keys, with the softmax in two passes. */

/* Returns the log of the softmax's denominator, for the backward pass. `sink` is one more score, which has no value.
 * A `cap` of 0 is none. */
INLINE float attend(const char *q, const char *k, const char *v, char *out, const i64 *slots, i64 keys, i64 kv_heads,
                    i64 width, i64 v_width, float scale, float cap, float sink, int type, float *scores) {
    vec peaks = splat(sink), masses = {0};
    for (i64 first = 0; first < keys; first += LANES) {
        vec dots[LANES] = {0};
        const char *rows[LANES];
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = k + slots[MIN(first + i, keys - 1)] * kv_heads * width * type;
        for (i64 at = 0; at < width; at += LANES) {
            vec query = load(q, at, width - at, type);
            UNROLL for (int i = 0; i < LANES; i++) dots[i] = FMA(query, load(rows[i], at, width - at, type), dots[i]);
        }
        vec score = totals(dots) * scale;
        if (cap) score = capped(score, cap);
        score = choose(first_lanes(keys - first), score, splat(-INFINITY));
        *(vec *)(scores + first) = score;
        peaks = choose(score > peaks, score, peaks);
    }
    float peak = peaks[0];
    for (int i = 1; i < LANES; i++) peak = peaks[i] > peak ? peaks[i] : peak;
    for (i64 first = 0; first < keys; first += LANES)
        masses += *(vec *)(scores + first) = exponential(*(vec *)(scores + first) - peak);
    float mass = keys ? total(masses) + exponential(splat(sink - peak))[0] : 1;
    for (i64 at = 0; at < v_width; at += 4 * LANES) {
        vec sum[4] = {0};
        for (i64 key = 0; key < keys; key++) {
            const char *row = v + slots[key] * kv_heads * v_width * type;
            UNROLL for (i64 i = 0; i < 4; i++)
                if (at + i * LANES < v_width)
                    sum[i] = FMA(splat(scores[key]), load(row, at + i * LANES, v_width - at - i * LANES, type), sum[i]);
        }
        UNROLL for (i64 i = 0; i < 4; i++)
            if (at + i * LANES < v_width) store(out, at + i * LANES, v_width - at - i * LANES, type, sum[i] / mass);
    }
    return peak + logf(mass);
}

/* Query t attends to the rows slots[start[t]:stop[t]] of k and v, which are [rows, kv_heads, width]. */
int tim_attention(const char *q, const char *k, const char *v, const float *sinks, char *out, float *log_mass,
                  const i64 *slots, const i64 *start, const i64 *stop, i64 queries, i64 heads, i64 kv_heads, i64 width,
                  i64 v_width, double scale, double cap, i64 type, i64 threads) {
    i64 longest = 0, work = 0, runs = CEIL(queries, 16);
    for (i64 t = 0; t < queries; t++) {
        work += stop[t] - start[t];
        longest = stop[t] - start[t] > longest ? stop[t] - start[t] : longest;
    }
    int failed = 0;
#pragma omp parallel num_threads(threads) if (work * heads * width > 4 * WORTH_THREADS) reduction(| : failed)
    {
        float *scores = allocate((longest + LANES) * 4);
        failed |= !scores;
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < kv_heads * runs; task++) {
            i64 shared = task / runs, first = task % runs * 16, group = heads / kv_heads;
            for (i64 t = first; scores && t < MIN(first + 16, queries); t++)
                for (i64 row = t * heads + shared * group, end = row + group; row < end; row++) {
                    const float sink = sinks ? sinks[row % heads] : -INFINITY;
#define ATTEND(w, vw, type) log_mass[row] = attend(q + row * w * type, k + shared * w * type, v + shared * vw * type, \
    out + row * vw * type, slots + start[t], stop[t] - start[t], kv_heads, w, vw, scale, cap, sink, type, scores)
                    /* The common sizes, as constants that the compiler unrolls. */
                    if (type == BF16 && width == 64 && v_width == 64) ATTEND(64, 64, BF16);
                    else if (type == BF16 && width == 128 && v_width == 128) ATTEND(128, 128, BF16);
                    else if (type == BF16) ATTEND(width, v_width, BF16);
                    else ATTEND(width, v_width, F32);
                }
        }
        free(scores);
    }
    return failed;
}

/* ---- Attention's gradient ----
 * No log-prob depends on it, so it may take tiles of queries and keys as they come. With P the softmax of the scores S
 * and G the output's gradient: dV = P^T G, dS = P * (G V^T - sum(G * out)), dQ = dS K and dK = dS^T Q. */

#define PAIR (2 * LANES) /* the columns that `add_product` holds in registers, for 4 rows */
#define QUERY_TILE 48    /* with KEY_TILE, as much as leaves a tile's factors in the first two caches */
#define KEY_TILE 64

/* c[m, n] += a[m, k] @ b[k, n], where a's strides are given, 4 divides m and PAIR divides n. */
static void add_product(float *c, i64 c_pitch, const float *a, i64 by_row, i64 by_depth, const float *b, i64 b_pitch,
                        i64 m, i64 n, i64 k) {
    for (i64 column = 0; column < n; column += PAIR)
        for (i64 row = 0; row < m; row += 4) {
            vec sum[4][2] = {0};
            for (i64 at = 0; at < k; at++) {
                const vec *right = (const vec *)(b + at * b_pitch + column);
                UNROLL for (int r = 0; r < 4; r++) {
                    vec left = splat(a[(row + r) * by_row + at * by_depth]);
                    UNROLL for (int i = 0; i < 2; i++) sum[r][i] = FMA(left, right[i], sum[r][i]);
                }
            }
            UNROLL for (int r = 0; r < 4; r++)
                UNROLL for (int i = 0; i < 2; i++) ((vec *)(c + (row + r) * c_pitch + column))[i] += sum[r][i];
        }
}

static void widen(float *to, const char *from, i64 width, int type) {
    for (i64 at = 0; at < width; at += LANES) *(vec *)(to + at) = load(from, at, width - at, type);
}

/* Consecutive queries that share their keys, slots[low:high], with no other. */
typedef struct { i64 first, end, low, high; } Sequence;

typedef struct {
    const char *q, *k, *v, *out, *grad;
    const float *log_mass;
    const i64 *slots, *start, *stop;
    char *grad_q;
    float *grad_k, *grad_v;
    i64 heads, kv_heads, width, v_width, pitch; /* pitch: either width, padded */
    float scale, cap;
    int type;
} Attention;

/* One sequence's keys in float32, each [keys, pitch]. The transposes are [tiles, pitch, KEY_TILE]. */
typedef struct { float *k, *k_transposed, *v_transposed, *grad_k, *grad_v; } Keys;

/* For the rows from `first` of a sequence's queries times the heads that share the key head `shared`. */
static void differentiate_tile(const Attention *a, Sequence s, i64 shared, i64 first, Keys keys, float *scratch) {
    const i64 group = a->heads / a->kv_heads, pitch = a->pitch, count = MIN(QUERY_TILE, s.end * group - first);
    const i64 rows = CEIL(count, 4) * 4;
    float *q = scratch, *grad = q + rows * pitch, *grad_q = grad + rows * pitch;
    float weights[QUERY_TILE * KEY_TILE], slopes[QUERY_TILE * KEY_TILE], means[QUERY_TILE], log_mass[QUERY_TILE];
    i64 places[QUERY_TILE], starts[QUERY_TILE] = {0}, stops[QUERY_TILE] = {0}, low = s.high - s.low, high = 0;
    memset(scratch, 0, 3 * rows * pitch * F32);
    for (i64 r = 0; r < count; r++) {
        const i64 t = (first + r) / group, place = places[r] = t * a->heads + shared * group + (first + r) % group;
        if (a->start[t] >= a->stop[t]) continue;
        starts[r] = a->start[t] - s.low, stops[r] = a->stop[t] - s.low, log_mass[r] = a->log_mass[place];
        low = MIN(low, starts[r]), high = MAX(high, stops[r]);
        widen(q + r * pitch, a->q + place * a->width * a->type, a->width, a->type);
        widen(grad + r * pitch, a->grad + place * a->v_width * a->type, a->v_width, a->type);
        const char *out = a->out + place * a->v_width * a->type;
        vec sum = {0};
        for (i64 at = 0; at < a->v_width; at += LANES)
            sum = FMA(*(vec *)(grad + r * pitch + at), load(out, at, a->v_width - at, a->type), sum);
        means[r] = total(sum);
    }
    for (i64 key = low / KEY_TILE * KEY_TILE; key < high; key += KEY_TILE) {
        const i64 columns = MIN(KEY_TILE, CEIL(high - key, PAIR) * PAIR), at = key * pitch;
        memset(weights, 0, rows * KEY_TILE * F32);
        memset(slopes, 0, rows * KEY_TILE * F32);
        add_product(weights, KEY_TILE, q, pitch, 1, keys.k_transposed + at, KEY_TILE, rows, columns, a->width);
        add_product(slopes, KEY_TILE, grad, pitch, 1, keys.v_transposed + at, KEY_TILE, rows, columns, a->v_width);
        for (i64 r = 0; r < count; r++)
            for (i64 column = 0; column < columns && starts[r] < stops[r]; column += LANES) {
                vec *weight = (vec *)(weights + r * KEY_TILE + column);
                vec *slope = (vec *)(slopes + r * KEY_TILE + column);
                ints seen = first_lanes(stops[r] - key - column) & ~first_lanes(starts[r] - key - column);
                vec score = a->cap ? capped(*weight * a->scale, a->cap) : *weight * a->scale;
                *weight = choose(seen, exponential(score - log_mass[r]), splat(0));
                *slope = *weight * (*slope - means[r]) * a->scale;
                if (a->cap) *slope *= 1 - score * score / (a->cap * a->cap);
            }
        add_product(grad_q, pitch, slopes, KEY_TILE, 1, keys.k + at, pitch, rows, pitch, columns);
        add_product(keys.grad_k + at, pitch, slopes, 1, KEY_TILE, q, pitch, columns, pitch, rows);
        add_product(keys.grad_v + at, pitch, weights, 1, KEY_TILE, grad, pitch, columns, pitch, rows);
    }
    for (i64 r = 0; r < count; r++)
        for (i64 at = 0; at < a->width; at += LANES)
            store(a->grad_q, places[r] * a->width + at, a->width - at, a->type, *(vec *)(grad_q + r * pitch + at));
}

static void differentiate_sequence(const Attention *a, Sequence s, i64 shared, float *scratch) {
    const i64 pitch = a->pitch, count = s.high - s.low, size = CEIL(count, KEY_TILE) * KEY_TILE * pitch;
    const i64 group = a->heads / a->kv_heads;
    float *held = scratch + 3 * QUERY_TILE * pitch;
    const Keys keys = {held, held + size, held + 2 * size, held + 3 * size, held + 4 * size};
    memset(held, 0, 5 * size * F32);
    for (i64 key = 0; key < count; key++) {
        const i64 row = a->slots[s.low + key] * a->kv_heads + shared, column = key % KEY_TILE;
        const i64 place = (key - column) * pitch + column;
        widen(keys.k + key * pitch, a->k + row * a->width * a->type, a->width, a->type);
        widen(scratch, a->v + row * a->v_width * a->type, a->v_width, a->type);
        for (i64 at = 0; at < a->width; at++) keys.k_transposed[place + at * KEY_TILE] = keys.k[key * pitch + at];
        for (i64 at = 0; at < a->v_width; at++) keys.v_transposed[place + at * KEY_TILE] = scratch[at];
    }
    for (i64 first = s.first * group; first < s.end * group; first += QUERY_TILE)
        differentiate_tile(a, s, shared, first, keys, scratch);
    for (i64 key = 0; key < count; key++) {
        const i64 row = (s.low + key) * a->kv_heads + shared;
        memcpy(a->grad_k + row * a->width, keys.grad_k + key * pitch, a->width * F32);
        memcpy(a->grad_v + row * a->v_width, keys.grad_v + key * pitch, a->v_width * F32);
    }
}

/* grad_k and grad_v come zeroed, with a row for each of `slots`. No query from t on sees a key before lowest[t], and
 * none up to t a key from highest[t] on. */
int tim_attention_gradient(const char *q, const char *k, const char *v, const char *out, const char *grad,
                           const float *log_mass, const i64 *slots, const i64 *start, const i64 *stop,
                           const i64 *lowest, const i64 *highest, char *grad_q, float *grad_k, float *grad_v,
                           i64 queries, i64 heads, i64 kv_heads, i64 width, i64 v_width, double scale, double cap,
                           i64 type, i64 threads) {
    const i64 pitch = CEIL(MAX(width, v_width), PAIR) * PAIR;
    const Attention a = {q, k, v, out, grad, log_mass, slots, start, stop, grad_q, grad_k, grad_v,
                         heads, kv_heads, width, v_width, pitch, scale, cap, type};
    Sequence *sequences = allocate(queries * sizeof(Sequence));
    if (!sequences) return 1;
    i64 count = 0, longest = 0;
    for (i64 first = 0, end = 1; end <= queries; end++)
        if (end == queries || highest[end - 1] <= lowest[end]) {
            sequences[count++] = (Sequence){first, end, lowest[first], highest[end - 1]};
            longest = MAX(longest, highest[end - 1] - lowest[first]);
            first = end;
        }
    int failed = 0;
#pragma omp parallel num_threads(threads) if (queries * heads * width > WORTH_THREADS) reduction(| : failed)
    {
        float *scratch = allocate((3 * QUERY_TILE + 5 * (longest + KEY_TILE)) * pitch * F32);
        failed |= !scratch;
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < count * kv_heads; task++)
            if (scratch) differentiate_sequence(&a, sequences[task / kv_heads], task % kv_heads, scratch);
        free(scratch);
    }
    free(sequences);
    return failed;
}

/* ---- Rows and elements ---- */

INLINE float row_sum(const char *x, i64 width, int type) {
    vec sum = {0};
    for (i64 at = 0; at < width; at += LANES) sum += load(x, at, width - at, type);
    return total(sum);
}

int tim_sum(const char *x, float *out, i64 rows, i64 width, i64 type, i64 threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) out[row] = row_sum(x + row * width * type, width, type);
    return 0;
}

/* LayerNorm if `centred`, else RMSNorm. */
int tim_norm(const char *x, const char *weight, const char *bias, char *out, i64 rows, i64 width, double eps,
             i64 centred, i64 type, i64 threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        const char *values = x + row * width * type;
        float mean = centred ? row_sum(values, width, type) / width : 0;
        vec squares = {0};
        for (i64 at = 0; at < width; at += LANES) {
            vec deviation = choose(first_lanes(width - at), load(values, at, width - at, type) - mean, splat(0));
            squares = FMA(deviation, deviation, squares);
        }
        float scale = 1 / sqrtf(total(squares) / width + (float)eps);
        for (i64 at = 0; at < width; at += LANES) {
            vec value = (load(values, at, width - at, type) - mean) * scale;
            if (weight) value *= load(weight, at, width - at, type);
            if (bias) value += load(bias, at, width - at, type);
            store(out, row * width + at, width - at, type, value);
        }
    }
    return 0;
}

/* In the order of POINTWISE in kernels.py. */
enum { SILU, SIGMOID, GELU_TANH, GELU, SOFTPLUS, TANH, COS, SIN };

int tim_pointwise(const char *x, char *out, i64 size, i64 function, i64 type, i64 threads) {
#pragma omp parallel for num_threads(threads) if (size > WORTH_THREADS)
    for (i64 at = 0; at < size; at += LANES) {
        vec v = load(x, at, size - at, type);
        if (function == SILU) v /= 1 + exponential(-v);
        else if (function == SIGMOID) v = 1 / (1 + exponential(-v));
        else if (function == GELU_TANH) v /= 1 + exponential(-1.59576912f * v * (1 + 0.044715f * v * v));
        else
            for (int i = 0; i < LANES; i++)
                v[i] = function == GELU ? 0.5f * v[i] * erfcf(-0.70710678f * v[i])
                     : function == SOFTPLUS ? (v[i] > 20 ? v[i] : log1pf(expf(v[i])))
                     : function == TANH ? tanhf(v[i]) : function == COS ? cosf(v[i]) : sinf(v[i]);
        store(out, at, size - at, type, v);
    }
    return 0;
}

/* ---- Gated DeltaNet ----
 * recurrence.py has the maths. A segment goes on from the state in row sources[i], and leaves its own in targets[i]. */

/* The history is [rows, taps - 1, channels], with the strides given. */
int tim_convolve(const char *x, const char *weight, char *out, const i64 *starts, const i64 *stops, const i64 *sources,
                 const i64 *targets, float *history, i64 row_stride, i64 tap_stride, i64 channel_stride, i64 segments,
                 i64 tokens, i64 channels, i64 taps, i64 type, i64 threads) {
#pragma omp parallel for num_threads(threads) if (tokens * channels > WORTH_THREADS)
    for (i64 at = 0; at < channels; at += LANES) {
        const i64 count = MIN(LANES, channels - at);
        vec weights[taps], window[taps];
        memset(weights, 0, sizeof weights);
        for (i64 tap = 0; tap < taps; tap++)
            for (i64 i = 0; i < count; i++) weights[tap][i] = load(weight, (at + i) * taps + tap, 1, type)[0];
        for (i64 s = 0; s < segments; s++) {
#define KEPT(row) history[(row) * row_stride + tap * tap_stride + (at + i) * channel_stride]
            memset(window, 0, sizeof window);
            for (i64 tap = 0; tap < taps - 1 && sources[s] >= 0; tap++)
                for (i64 i = 0; i < count; i++) window[tap][i] = KEPT(sources[s]);
            for (i64 t = starts[s]; t < stops[s]; t++) {
                vec sum = {0};
                window[taps - 1] = load(x, t * channels + at, count, type);
                for (i64 tap = 0; tap < taps; tap++) sum = FMA(weights[tap], window[tap], sum);
                for (i64 tap = 1; tap < taps; tap++) window[tap - 1] = window[tap];
                store(out, t * channels + at, count, type, sum / (1 + exponential(-sum)));
            }
            for (i64 tap = 0; tap < taps - 1 && targets[s] >= 0; tap++)
                for (i64 i = 0; i < count; i++) KEPT(targets[s]) = window[tap][i];
        }
    }
    return 0;
}

/* One head's state, [width, vectors], and rows to work in. Every row is padded with zeros to whole vectors. */
typedef struct { i64 width, v_width, vectors; vec *state, *x, *y; float *q, *k; } Memory;

static Memory new_memory(i64 width, i64 v_width) {
    const i64 vectors = CEIL(v_width, 4 * LANES) * 4, keys = CEIL(width, LANES);
    const i64 bytes = ((width + 2) * vectors + 2 * keys) * sizeof(vec);
    vec *state = allocate(bytes);
    if (!state) return (Memory){0};
    memset(state, 0, bytes);
    vec *x = state + width * vectors, *q = x + 2 * vectors;
    return (Memory){width, v_width, vectors, state, x, x + vectors, (float *)q, (float *)(q + keys)};
}

/* From [width, v_width], or zeros. */
static void set_state(Memory m, const float *from) {
    memset(m.state, 0, m.width * m.vectors * sizeof(vec));
    for (i64 d = 0; from && d < m.width; d++) memcpy(m.state + d * m.vectors, from + d * m.v_width, m.v_width * F32);
}

static void get_state(Memory m, float *to) {
    for (i64 d = 0; d < m.width; d++) memcpy(to + d * m.v_width, m.state + d * m.vectors, m.v_width * F32);
}

/* out = S^T key. */
static void recall(Memory m, const float *key, vec *out) {
    for (i64 at = 0; at < m.vectors; at += 4) {
        vec sum[4] = {0};
        for (i64 d = 0; d < m.width; d++)
            UNROLL for (int i = 0; i < 4; i++) sum[i] = FMA(splat(key[d]), m.state[d * m.vectors + at + i], sum[i]);
        UNROLL for (int i = 0; i < 4; i++) out[at + i] = sum[i];
    }
}

/* S = decay S + strength key value^T. */
static void remember(Memory m, float decay, float strength, const float *key, const vec *value) {
    for (i64 d = 0; d < m.width; d++) {
        const vec factor = splat(strength * key[d]);
        vec *row = m.state + d * m.vectors;
        for (i64 at = 0; at < m.vectors; at++) row[at] = FMA(factor, value[at], row[at] * decay);
    }
}

/* out = factor S value. */
static void project(Memory m, float factor, const vec *value, float *out) {
    for (i64 d = 0; d < m.width; d++) {
        vec sum = {0};
        for (i64 at = 0; at < m.vectors; at++) sum = FMA(m.state[d * m.vectors + at], value[at], sum);
        out[d] = factor * total(sum);
    }
}

static void unit_vector(float *to, const char *from, i64 width, float eps, int type) {
    vec squares = {0};
    widen(to, from, width, type);
    for (i64 at = 0; at < width; at += LANES) squares = FMA(*(vec *)(to + at), *(vec *)(to + at), squares);
    const float scale = 1 / sqrtf(total(squares) + eps);
    for (i64 at = 0; at < width; at += LANES) *(vec *)(to + at) *= scale;
}

INLINE float element(const char *x, i64 index, int type) { return load(x, index, 1, type)[0]; }

int tim_delta_rule(const char *qkv, const char *a, const char *b, const char *a_log, const char *dt_bias, char *out,
                   const i64 *starts, const i64 *stops, const i64 *sources, const i64 *targets, float *states,
                   i64 row_stride, i64 segments, i64 tokens, i64 key_heads, i64 heads, i64 width, i64 v_width,
                   double eps, i64 type, i64 threads) {
    const i64 values = 2 * key_heads * width, channels = values + heads * v_width, size = width * v_width;
    const float scale = 1 / sqrtf(width);
    int failed = 0;
#pragma omp parallel num_threads(threads) if (tokens * heads * size > 4 * WORTH_THREADS) reduction(| : failed)
    {
        const Memory m = new_memory(width, v_width);
        failed |= !m.state;
#pragma omp for schedule(dynamic)
        for (i64 task = 0; task < segments * heads; task++) {
            if (!m.state) continue;
            const i64 s = task / heads, head = task % heads, shared = head / (heads / key_heads);
            const float rate = expf(element(a_log, head, type)), bias = element(dt_bias, head, type);
            set_state(m, sources[s] < 0 ? 0 : states + sources[s] * row_stride + head * size);
            for (i64 t = starts[s]; t < stops[s]; t++) {
                const char *row = qkv + t * channels * type;
                const i64 place = t * heads + head;
                const float step = element(a, place, type) + bias;
                const float decay = expf(-rate * (MAX(step, 0) + log1pf(expf(-fabsf(step)))));
                unit_vector(m.q, row + shared * width * type, width, eps, type);
                unit_vector(m.k, row + (key_heads + shared) * width * type, width, eps, type);
                widen((float *)m.y, row + (values + head * v_width) * type, v_width, type);
                recall(m, m.k, m.x);
                for (i64 at = 0; at < m.vectors; at++) m.x[at] = m.y[at] - decay * m.x[at];
                remember(m, decay, 1 / (1 + expf(-element(b, place, type))), m.k, m.x);
                recall(m, m.q, m.x);
                for (i64 at = 0; at < v_width; at += LANES)
                    store(out, place * v_width + at, v_width - at, type, m.x[at / LANES] * scale);
            }
            if (targets[s] >= 0) get_state(m, states + targets[s] * row_stride + head * size);
        }
        free(m.state);
    }
    return failed;
}

/* Without `residuals` it gives du, and dP at each `period`-th token. With them it gives D u in `grad_k`. */
int tim_delta_reverse(const float *k, const float *decay, const float *beta, const float *grad, float *grad_u,
                      float *grad_states, const i64 *starts, const i64 *stops, const float *q, const float *residuals,
                      float *grad_k, i64 period, i64 segments, i64 heads, i64 width, i64 v_width, i64 threads) {
    int failed = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(| : failed)
    for (i64 task = 0; task < segments * heads; task++) {
        const i64 s = task / heads, head = task % heads;
        const Memory m = new_memory(width, v_width);
        failed |= !m.state;
        for (i64 t = stops[s] - 1; m.state && t >= starts[s]; t--) {
            const i64 row = t * heads + head;
            memcpy(m.y, grad + row * v_width, v_width * F32);
            remember(m, t + 1 < stops[s] ? decay[row + heads] : 0, 1, q + row * width, m.y);
            recall(m, k + row * width, m.x);
            if (residuals) {
                memcpy(m.y, residuals + row * v_width, v_width * F32);
                project(m, beta[row], m.y, grad_k + row * width);
            }
            remember(m, 1, -beta[row], k + row * width, m.x);
            if (residuals) continue;
            memcpy(grad_u + row * v_width, m.x, v_width * F32);
            if (t % period == 0) get_state(m, grad_states + (t / period * heads + head) * width * v_width);
        }
        free(m.state);
    }
    return failed;
}

/* It gives r, dq, P dv in `grad_k`, and the inner product of dP and P at each `period`-th token. */
int tim_delta_replay(const float *k, const float *decay, const float *beta, const float *grad, const float *grad_u,
                     const float *grad_states, const i64 *starts, const i64 *stops, const float *v, float *residuals,
                     float *grad_q, float *grad_k, float *anchors, i64 period, i64 segments, i64 heads, i64 width,
                     i64 v_width, i64 threads) {
    int failed = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(| : failed)
    for (i64 task = 0; task < segments * heads; task++) {
        const i64 s = task / heads, head = task % heads;
        const Memory m = new_memory(width, v_width);
        failed |= !m.state;
        for (i64 t = starts[s]; m.state && t < stops[s]; t++) {
            const i64 row = t * heads + head, anchor = t / period * heads + head;
            if (t % period == 0) {
                double sum = 0;
                for (i64 d = 0; d < width; d++)
                    for (i64 at = 0, first = (anchor * width + d) * v_width; at < v_width; at++)
                        sum += ((float *)(m.state + d * m.vectors))[at] * grad_states[first + at];
                anchors[anchor] = decay[row] * sum;
            }
            memcpy(m.y, grad_u + row * v_width, v_width * F32);
            project(m, decay[row] * beta[row], m.y, grad_k + row * width);
            memcpy(m.y, v + row * v_width, v_width * F32);
            recall(m, k + row * width, m.x);
            for (i64 at = 0; at < m.vectors; at++) m.x[at] = m.y[at] - decay[row] * m.x[at];
            memcpy(residuals + row * v_width, m.x, v_width * F32);
            remember(m, decay[row], beta[row], k + row * width, m.x);
            memcpy(m.y, grad + row * v_width, v_width * F32);
            project(m, 1, m.y, grad_q + row * width);
        }
        free(m.state);
    }
    return failed;
}
