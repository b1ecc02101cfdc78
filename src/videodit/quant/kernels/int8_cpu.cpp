// Rotated INT8 on a CPU, as ../rotated_int8.py defines it: rotation and rounding in one pass over
// memory, the rescaling of a product, and a GEMM for AVX2, where torch's own is a plain loop.

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <memory>
#include <vector>

namespace {

constexpr int64_t kParallelFrom = 1 << 14;  // elements; fewer are not worth waking a thread
using bf16 = uint16_t;

inline float as_float(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
inline uint32_t as_bits(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
inline uint32_t bf16_bits(float x) {
  const uint32_t bits = as_bits(x);
  return x != x ? 0x7FC00000 : (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000;
}
inline float load(float x) { return as_float(bf16_bits(x)); }
inline float load(bf16 x) { return as_float(static_cast<uint32_t>(x) << 16); }
inline void store(float& to, float x) { to = x; }
inline void store(bf16& to, float x) { to = bf16_bits(x) >> 16; }

// One factor of the Kronecker power: each of four values becomes half their sum less its mirror.
template <int kStride>
void butterflies(float* x, int64_t width) {
  for (float* p = x; p < x + width; p += 4 * kStride)
    for (int i = 0; i < kStride; ++i) {
      const float a = p[i], b = p[i + kStride], c = p[i + 2 * kStride], d = p[i + 3 * kStride];
      const float half = 0.5f * ((a + b) + (c + d));
      p[i] = half - d, p[i + kStride] = half - c, p[i + 2 * kStride] = half - b, p[i + 3 * kStride] = half - a;
    }
}

void rotate(float* x, int64_t width, int group) {
  if (group >= 4) butterflies<1>(x, width);
  if (group >= 16) butterflies<4>(x, width);
  if (group >= 64) butterflies<16>(x, width);
  if (group >= 256) butterflies<64>(x, width);
}

template <typename In>
void quantize(const In* x, int8_t* codes, float* scales, int64_t rows, int64_t width, int group, int threads) {
#pragma omp parallel num_threads(threads) if (rows * width >= kParallelFrom)
  {
    std::vector<float> scratch(width);
    float* __restrict row = scratch.data();
#pragma omp for schedule(static)
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t i = 0; i < width; ++i) row[i] = load(x[r * width + i]);
      rotate(row, width, group);
      uint32_t most = 0;  // as integers the order is the same, and NaN sorts above inf
      for (int64_t i = 0; i < width; ++i) most = std::max(most, as_bits(row[i]) & 0x7FFFFFFF);
      const float scale = scales[r] = as_float(std::max(most, as_bits(1e-30f))) / 127.0f;
      int8_t* __restrict out = codes + r * width;
      if (most >= 0x7F800000) {
        memset(out, 0, width);
        continue;
      }
      // Adding 1.5 * 2^23 rounds ties to even, and leaves the integer in the low bits.
      for (int64_t i = 0; i < width; ++i) out[i] = static_cast<int8_t>(as_bits(row[i] / scale + 12582912.0f));
    }
  }
}

template <typename Out>
void decode(const int8_t* codes, const float* scales, Out* out, int64_t rows, int64_t width, int group, int threads) {
#pragma omp parallel num_threads(threads) if (rows * width >= kParallelFrom)
  {
    std::vector<float> scratch(width);
    float* __restrict row = scratch.data();
#pragma omp for schedule(static)
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t i = 0; i < width; ++i) row[i] = codes[r * width + i];
      rotate(row, width, group);
      const float scale = scales[r];
      for (int64_t i = 0; i < width; ++i) store(out[r * width + i], row[i] * scale);
    }
  }
}

template <typename Out>
inline void rescale_row(const int32_t* __restrict sums, float x_scale, const float* __restrict weight_scales,
                        const float* __restrict bias, Out* __restrict out, int64_t count) {
  if (bias)
    for (int64_t i = 0; i < count; ++i) store(out[i], float(sums[i]) * x_scale * weight_scales[i] + bias[i]);
  else
    for (int64_t i = 0; i < count; ++i) store(out[i], float(sums[i]) * x_scale * weight_scales[i]);
}

template <typename Out>
void rescale(const int32_t* sums, const float* x_scales, const float* weight_scales, const float* bias, Out* out,
             int64_t rows, int64_t columns, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * columns >= kParallelFrom)
  for (int64_t r = 0; r < rows; ++r)
    rescale_row(sums + r * columns, x_scales[r], weight_scales, bias, out + r * columns, columns);
}

#ifdef __AVX2__
// AVX2's 8-bit product saturates. Its 16-bit one is exact, and does twice the work of an fp32 one.
constexpr int kRows = 6, kColumns = 16;  // a tile's twelve sums stay in registers
constexpr int kPanels = 4, kDepth = 256;  // tiles side by side, and pairs of K at a time

// Widen `lanes` rows to 16 bits, interleaved by pairs: [pairs, lanes, 2]. What is missing is zero.
void interleave(const int8_t* from, int64_t rows, int64_t width, int lanes, int32_t* to) {
  const int64_t pairs = (width + 1) / 2;
  if (rows < lanes) std::fill(to, to + pairs * lanes, 0);
  for (int lane = 0; lane < std::min<int64_t>(rows, lanes); ++lane) {
    const int8_t* row = from + lane * width;
    for (int64_t k = 0; k < width / 2; ++k)
      to[k * lanes + lane] = uint16_t(row[2 * k]) | uint32_t(uint16_t(row[2 * k + 1])) << 16;
    if (width % 2) to[(pairs - 1) * lanes + lane] = uint16_t(row[width - 1]);
  }
}

// A tile takes all 16 registers. Left to choose them, GCC spills the sums, which halves the speed.
#define EACH_ROW(DO) DO(0, 0, 1) DO(1, 2, 3) DO(2, 4, 5) DO(3, 6, 7) DO(4, 8, 9) DO(5, 10, 11)
#define LOAD(row, left, right)                          \
  "vmovdqu " #row "*%c[line](%[sums]), %%ymm" #left "\n" \
  "vmovdqu " #row "*%c[line]+32(%[sums]), %%ymm" #right "\n"
#define ADD(row, left, right)                            \
  "vpbroadcastd " #row "*4(%[x]), %%ymm14\n"             \
  "vpmaddwd %%ymm14, %%ymm12, %%ymm15\n"                 \
  "vpmaddwd %%ymm14, %%ymm13, %%ymm14\n"                 \
  "vpaddd %%ymm15, %%ymm" #left ", %%ymm" #left "\n"     \
  "vpaddd %%ymm14, %%ymm" #right ", %%ymm" #right "\n"
#define STORE(row, left, right)                          \
  "vmovdqu %%ymm" #left ", " #row "*%c[line](%[sums])\n" \
  "vmovdqu %%ymm" #right ", " #row "*%c[line]+32(%[sums])\n"

inline void add_tile(const int32_t* x, const int32_t* weight, int64_t pairs, int32_t* sums, int64_t to_next_tile) {
  asm volatile(EACH_ROW(LOAD)
               "1: vmovdqu (%[weight]), %%ymm12\n"
               "vmovdqu 32(%[weight]), %%ymm13\n"
               "prefetcht1 (%[x], %[ahead], 4)\n"
               EACH_ROW(ADD)
               "add $24, %[x]\n"
               "add $64, %[weight]\n"
               "dec %[pairs]\n"
               "jnz 1b\n"
               EACH_ROW(STORE)
               : [x] "+r"(x), [weight] "+r"(weight), [pairs] "+r"(pairs)
               : [sums] "r"(sums), [ahead] "r"(to_next_tile), [line] "i"(4 * kPanels * kColumns)
               : "cc", "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
                 "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
}

template <typename Out>
void matmul(const int8_t* x, const int8_t* weight, const float* x_scales, const float* weight_scales,
            const float* bias, Out* out, int64_t rows, int64_t columns, int64_t width, int threads) {
  constexpr int kSpan = kPanels * kColumns, kBand = 256 * kRows;
  const int64_t pairs = (width + 1) / 2, most_tiles = (std::min<int64_t>(rows, kBand) + kRows - 1) / kRows;
  const std::unique_ptr<int32_t[]> inputs(new int32_t[most_tiles * kRows * pairs]);
#pragma omp parallel num_threads(threads) if (rows * columns >= kParallelFrom)
  {
    std::vector<int32_t> panels(kSpan * pairs), sums(most_tiles * kRows * kSpan);
    for (int64_t top = 0; top < rows; top += kBand) {
      const int64_t band = std::min<int64_t>(kBand, rows - top), tiles = (band + kRows - 1) / kRows;
#pragma omp for schedule(static)
      for (int64_t t = 0; t < tiles; ++t)
        interleave(x + (top + t * kRows) * width, band - t * kRows, width, kRows, &inputs[t * kRows * pairs]);
#pragma omp for schedule(dynamic)
      for (int64_t first = 0; first < columns; first += kSpan) {
        const int64_t span = std::min<int64_t>(kSpan, columns - first);
        for (int64_t c = 0; c < span; c += kColumns)
          interleave(weight + (first + c) * width, span - c, width, kColumns, &panels[c * pairs]);
        std::fill(sums.begin(), sums.end(), 0);
        for (int64_t k = 0; k < pairs; k += kDepth)
          for (int64_t t = 0; t < tiles; ++t)
            for (int64_t c = 0; c < span; c += kColumns)
              add_tile(&inputs[(t * pairs + k) * kRows], &panels[c * pairs + k * kColumns],
                       std::min<int64_t>(kDepth, pairs - k), &sums[t * kRows * kSpan + c], pairs * kRows);
        for (int64_t r = 0; r < band; ++r)
          rescale_row(&sums[r * kSpan], x_scales[top + r], weight_scales + first, bias ? bias + first : nullptr,
                      out + (top + r) * columns + first, span);
      }
    }
  }
}
#endif

}  // namespace

// All matrices are contiguous. `x` and `out` are fp32 or bf16, scales are fp32 with one for each row,
// and `bias` is fp32 or null.
extern "C" {

void int8_quantize(const void* x, bool is_bf16, int8_t* codes, float* scales, int64_t rows, int64_t width, int group,
                   int threads) {
  if (is_bf16) quantize(static_cast<const bf16*>(x), codes, scales, rows, width, group, threads);
  else quantize(static_cast<const float*>(x), codes, scales, rows, width, group, threads);
}

void int8_decode(void* out, bool is_bf16, const int8_t* codes, const float* scales, int64_t rows, int64_t width,
                 int group, int threads) {
  if (is_bf16) decode(codes, scales, static_cast<bf16*>(out), rows, width, group, threads);
  else decode(codes, scales, static_cast<float*>(out), rows, width, group, threads);
}

void int8_rescale(void* out, bool is_bf16, const float* x_scales, const float* weight_scales, const float* bias,
                  const int32_t* sums, int64_t rows, int64_t columns, int threads) {
  if (is_bf16) rescale(sums, x_scales, weight_scales, bias, static_cast<bf16*>(out), rows, columns, threads);
  else rescale(sums, x_scales, weight_scales, bias, static_cast<float*>(out), rows, columns, threads);
}

#ifdef __AVX2__
void int8_matmul(void* out, bool is_bf16, const float* x_scales, const float* weight_scales, const float* bias,
                 const int8_t* x, const int8_t* weight, int64_t rows, int64_t columns, int64_t width, int threads) {
  if (is_bf16) matmul(x, weight, x_scales, weight_scales, bias, static_cast<bf16*>(out), rows, columns, width, threads);
  else matmul(x, weight, x_scales, weight_scales, bias, static_cast<float*>(out), rows, columns, width, threads);
}
#endif
}
