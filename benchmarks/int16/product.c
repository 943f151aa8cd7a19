/* A linear layer in 16-bit integers, which AVX2 multiplies twice as fast as 32-bit floats. See clip.py.

   The sums are exact. They use Winograd's identity, which trades a multiplication for an addition:
   a0 b0 + a2 b2 = (a0 + b2)(a2 + b0) - a0 a2 - b0 b2. The last two terms are summed once for each row, as its `excess`.
   Sums may wrap around on the way, as only the result has to fit in 32 bits. */

#include <immintrin.h>
#include <math.h>
#include <stdint.h>

enum { ROWS = 4, COLUMNS = 16, DEPTH = 512 }; /* the tile that fits the registers, and the depth that fits the cache */

typedef struct {
  int16_t *whole;   /* laid out as [depth / DEPTH][rows / ROWS][DEPTH / 4][ROWS][4] */
  float *steps;     /* for each row, the value of one unit */
  uint32_t *excess; /* for each row */
} Rounded;

/* Round each row of x to integers. There is room for `padded` rows, which is a multiple of ROWS.
   A rounded row is shorter than the root of 2^31, so by Cauchy-Schwarz no product of two rows overflows.
   Its entries are below 2^14, so that no sum of two does. */
void round_rows(const float *x, int rows, int padded, int depth, Rounded to) {
  for (int row = 0; row < rows; row++, x += depth) {
    float squares = 0, largest = 0;
#pragma omp simd reduction(+ : squares) reduction(max : largest)
    for (int k = 0; k < depth; k++) {
      squares += x[k] * x[k];
      largest = fabsf(x[k]) > largest ? fabsf(x[k]) : largest;
    }
    to.steps[row] = isnan(squares) ? NAN : fmaxf(fmaxf(sqrtf(squares) / 46000, largest / 16300), 1e-30f);
    __m256 scale = _mm256_set1_ps(1 / to.steps[row]);
    __m128i excess = {0};
    for (int k = 0; k < depth; k += 8) {
      __m256i whole = _mm256_cvtps_epi32(_mm256_loadu_ps(x + k) * scale);
      __m128i eight = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
      int64_t *place = (int64_t *)(to.whole + (long)(k - k % DEPTH) * padded + (row - row % ROWS) * DEPTH);
      place[k % DEPTH + row % ROWS] = eight[0];
      place[k % DEPTH + row % ROWS + ROWS] = eight[1];
      excess = _mm_add_epi32(excess, _mm_madd_epi16(eight, _mm_srli_epi64(eight, 32)));
    }
    to.excess[row] = (uint32_t)excess[0] + (uint32_t)excess[1];
  }
}

/* One row of a tile takes four steps of the depth. Registers 0 to 7 hold the sums, and 8 to 11 the weights. */
#define ROW(offset, left, right)                                                           \
  "vbroadcastss " #offset "(%[a]), %%ymm12; vbroadcastss " #offset "+4(%[a]), %%ymm13;"    \
  "vpaddw %%ymm12, %%ymm10, %%ymm14; vpaddw %%ymm13, %%ymm8, %%ymm15;"                     \
  "vpaddw %%ymm12, %%ymm11, %%ymm12; vpaddw %%ymm13, %%ymm9, %%ymm13;"                     \
  "vpmaddwd %%ymm14, %%ymm15, %%ymm14; vpmaddwd %%ymm12, %%ymm13, %%ymm12;"                \
  "vpaddd %%ymm14, %" #left ", %" #left "; vpaddd %%ymm12, %" #right ", %" #right ";"
#define STEP(at)                                                                           \
  "vmovdqu 4*" #at "(%[b]), %%ymm8; vmovdqu 4*" #at "+32(%[b]), %%ymm9;"                   \
  "vmovdqu 4*" #at "+64(%[b]), %%ymm10; vmovdqu 4*" #at "+96(%[b]), %%ymm11;"              \
  ROW(at, 0, 1) ROW(at + 8, 2, 3) ROW(at + 16, 4, 5) ROW(at + 24, 6, 7)

/* Sum a tile over DEPTH. In C, the compiler would run out of registers. */
static inline void add_tile(__m256i s[2 * ROWS], const int16_t *a, const int16_t *b) {
  __asm__(".p2align 6; 1: prefetcht0 512(%[a]);" STEP(0) STEP(32) "add $64, %[a]; add $256, %[b]; cmp %[b], %[end]; jne 1b"
          : "+x"(s[0]), "+x"(s[1]), "+x"(s[2]), "+x"(s[3]), "+x"(s[4]), "+x"(s[5]), "+x"(s[6]), "+x"(s[7]),
            [a] "+&r"(a), [b] "+&r"(b)
          : [end] "r"(b + DEPTH * COLUMNS)
          : "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}

/* Compute y = x w^T + bias. Here w.whole is laid out as [depth / DEPTH][width / COLUMNS][DEPTH / 2][COLUMNS][2].
   Until the last block of the depth, y holds the integer sums. */
void product(Rounded x, int padded, int depth, Rounded w, const float *bias, int width, float *y) {
  const int16_t *panel = w.whole;
  for (int k = 0; k < depth; k += DEPTH)
    for (int column = 0; column < width; column += COLUMNS, panel += DEPTH * COLUMNS)
      for (int row = 0; row < padded; row += ROWS) {
        __m256i sums[2 * ROWS];
#pragma GCC unroll 4
        for (int r = 0; r < ROWS; r++) {
          sums[2 * r] = sums[2 * r + 1] = _mm256_setzero_si256();
          __builtin_prefetch(y + (long)(row + r) * width + column);
          __builtin_prefetch(panel + DEPTH * COLUMNS + 32 * (row + r), 0, 2);
        }
        add_tile(sums, x.whole + (long)k * padded + row * DEPTH, panel);
#pragma GCC unroll 8
        for (int each = 0; each < 2 * ROWS; each++) {
          int r = row + each / 2, c = column + each % 2 * 8;
          __m256i_u *place = (__m256i_u *)(y + (long)r * width + c);
          __v8su sum = (__v8su)sums[each];
          sum += k ? (__v8su)*place : -(__v8su)*(const __m256i_u *)(w.excess + c) - x.excess[r];
          if (k + DEPTH == depth)
            sum = (__v8su)(_mm256_cvtepi32_ps((__m256i)sum) * x.steps[r] * _mm256_loadu_ps(w.steps + c) +
                           _mm256_loadu_ps(bias + c));
          *place = (__m256i)sum;
        }
      }
}
