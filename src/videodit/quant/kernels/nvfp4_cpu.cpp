// The NVFP4 quantizer of ../nvfp4.py in two passes over memory: amax, then everything else.
// At the end stands calibration's `round_block`, of rounding.py.
//
// The loops are branch-free so that the compiler vectorises them for the processor at hand.
// Magnitudes are compared as integers: the order is the same, and NaN sorts above inf.
// Bit-for-bit results need -ffp-contract=off, and no -ffast-math.

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

namespace {

constexpr int kBlock = 16;
constexpr int kTileBlocks = 64;              // a tile's scratch arrays stay in the L1 cache
constexpr int kTile = kBlock * kTileBlocks;
constexpr int64_t kParallelFrom = 1 << 14;   // elements; fewer are not worth waking a thread
constexpr int32_t kMagnitude = 0x7FFFFFFF;
constexpr int32_t kExponent = 0x7F800000;    // also the bits of inf
constexpr int32_t kNaN = 0x7FC00000;
constexpr int32_t kBf16Overflow = 0x7F7F8000;  // the least magnitude that rounds to inf in bf16

using bf16 = uint16_t;

inline float as_float(int32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
inline int32_t as_int(float x) { int32_t bits; memcpy(&bits, &x, 4); return bits; }
inline int32_t imin(int32_t a, int32_t b) { return a < b ? a : b; }
inline int32_t imax(int32_t a, int32_t b) { return a > b ? a : b; }

inline int32_t load(float x) { return as_int(x); }
inline int32_t load(bf16 x) { return static_cast<int32_t>(static_cast<uint32_t>(x) << 16); }
inline void store(float& to, int32_t bits) { to = as_float(bits); }
inline void store(bf16& to, int32_t bits) { to = static_cast<uint32_t>(bits) >> 16; }

inline int32_t round_to_bf16(int32_t magnitude) {
  uint32_t bits = magnitude;
  return (bits + 0x7FFF + ((bits >> 16) & 1)) & 0x7FFF0000;
}

// Round to a small float format, ties to even, saturating. Adding a number whose last place is the
// format's spacing makes the processor do the rounding.
inline float round_to_grid(float magnitude, float largest, float smallest_normal, int mantissa_bits) {
  int32_t bits = imin(as_int(magnitude) & kMagnitude, as_int(largest));
  int32_t binade = imax(bits & kExponent, as_int(smallest_normal));
  float magic = as_float(binade + ((23 - mantissa_bits) << 23));
  return (as_float(bits) + magic) - magic;
}

template <typename In>
int32_t finite_max(const In* x, int count) {
  int32_t most = 0;
  for (int i = 0; i < count; ++i) {
    int32_t magnitude = load(x[i]) & kMagnitude;
    most = imax(most, magnitude & -static_cast<int32_t>(magnitude < kBf16Overflow));
  }
  return most;
}

template <typename In, typename Out>
void quantize_tile(const In* __restrict x, Out* __restrict out, int blocks, float encode) {
  // Halving four times finds the block maxima with whole vectors, unlike a reduction per block.
  alignas(64) int32_t a[kTile / 2], b[kTile / 4];
  for (int i = 0; i < blocks * 8; ++i)
    a[i] = imax(load(x[2 * i]) & kMagnitude, load(x[2 * i + 1]) & kMagnitude);
  for (int i = 0; i < blocks * 4; ++i) b[i] = imax(a[2 * i], a[2 * i + 1]);
  for (int i = 0; i < blocks * 2; ++i) a[i] = imax(b[2 * i], b[2 * i + 1]);
  for (int i = 0; i < blocks; ++i) b[i] = imax(a[2 * i], a[2 * i + 1]);

  // A scale of 0 or NaN decides its block's values alone, whatever its inverse does to the codes.
  alignas(64) float scales[kTileBlocks], inverses[kTileBlocks];
  const float decode = 1.0f / encode;
  for (int i = 0; i < blocks; ++i) {
    float wanted = encode * (as_float(round_to_bf16(b[i])) * (1.0f / 6.0f));
    float scale = round_to_grid(wanted, 448.0f, 0x1p-6f, 3);
    inverses[i] = 1.0f / (scale * decode);
    scales[i] = as_float(imax(as_int(scale), b[i] < kBf16Overflow ? 0 : kNaN));
  }

  for (int i = 0; i < blocks; ++i) {
    const float scale = scales[i], inverse = inverses[i];
#pragma omp simd simdlen(16)
    for (int j = 0; j < kBlock; ++j) {
      int32_t bits = load(x[i * kBlock + j]);
      int32_t magnitude = sizeof(In) == 2 ? bits & kMagnitude : round_to_bf16(bits & kMagnitude);
      float value = round_to_grid(as_float(magnitude) * inverse, 6.0f, 1.0f, 1) * scale;
      float with_sign = as_float(as_int(value) | (bits & ~kMagnitude));
      store(out[i * kBlock + j], as_int(with_sign + 0.0f));  // -0 becomes 0
    }
  }
}

// A large output is freshly mapped, and faulting it in by small pages takes longer than filling it.
template <typename Out>
void prefer_huge_pages(Out* out, int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t first = (uintptr_t(out) + kPage - 1) & -kPage, last = uintptr_t(out + count) & -kPage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

inline int64_t tiles_in(int64_t size) { return (size + kTile - 1) / kTile; }
inline int tile_length(int64_t size, int64_t t) {
  return size - t * kTile < kTile ? int(size - t * kTile) : kTile;
}

template <typename In>
float sample_amax(const In* x, int64_t size, int threads) {
  int32_t amax = 0;
#pragma omp parallel for schedule(static) reduction(max : amax) num_threads(threads) \
    if (size >= kParallelFrom)
  for (int64_t t = 0; t < tiles_in(size); ++t)
    amax = imax(amax, finite_max(x + t * kTile, tile_length(size, t)));
  return as_float(round_to_bf16(amax));
}

inline float encode_scale(float amax) {
  const float scale = 2688.0f / amax;
  return scale < 0x1p116f ? scale : 0x1p116f;
}

template <typename In, typename Out>
void quantize(const void* xs, void* outs, const float* amax, float* decode, int64_t samples,
              int64_t size, int threads) {
  prefer_huge_pages(static_cast<Out*>(outs), samples * size);
  for (int64_t s = 0; s < samples; ++s) {
    const In* x = static_cast<const In*>(xs) + s * size;
    Out* out = static_cast<Out*>(outs) + s * size;
    const float encode = encode_scale(amax ? amax[s] : sample_amax(x, size, threads));
#pragma omp parallel for schedule(static) num_threads(threads) if (size >= kParallelFrom)
    for (int64_t t = 0; t < tiles_in(size); ++t)
      quantize_tile(x + t * kTile, out + t * kTile, tile_length(size, t) / kBlock, encode);
    decode[s] = 1.0f / encode;
  }
}

// One tile of guidance's two passes, as their mean and half their difference. It never leaves the cache.
struct PairTile {
  alignas(64) float mean[kTile], difference[kTile];
  int length;

  template <typename In>
  PairTile(const In* positive, const In* negative, int64_t size, int64_t t) : length(tile_length(size, t)) {
    for (int i = 0, count = length; i < count; ++i) {
      const float a = 0.5f * as_float(load(positive[t * kTile + i]));
      const float b = 0.5f * as_float(load(negative[t * kTile + i]));
      mean[i] = a + b, difference[i] = a - b;
    }
  }
};

// Stores the mean's amax at amax[0], and the difference's at amax[pairs].
template <typename In>
void pair_amax(const In* x, float* amax, int64_t pairs, int64_t size, int threads) {
  int32_t mean = 0, difference = 0;
#pragma omp parallel for schedule(static) reduction(max : mean, difference) num_threads(threads) \
    if (size >= kParallelFrom)
  for (int64_t t = 0; t < tiles_in(size); ++t) {
    const PairTile tile(x, x + pairs * size, size, t);
    mean = imax(mean, finite_max(tile.mean, tile.length));
    difference = imax(difference, finite_max(tile.difference, tile.length));
  }
  amax[0] = as_float(round_to_bf16(mean)), amax[pairs] = as_float(round_to_bf16(difference));
}

template <typename In, typename Out>
void quantize_pairs(const void* xs, void* outs, const float* amax, float* decode, int64_t samples,
                    int64_t size, int threads) {
  prefer_huge_pages(static_cast<Out*>(outs), samples * size);
  for (int64_t s = 0, pairs = samples / 2; s < pairs; ++s) {
    const In* x = static_cast<const In*>(xs) + s * size;
    Out* out = static_cast<Out*>(outs) + s * size;
    if (!amax) pair_amax(x, decode + s, pairs, size, threads);
    const float* largest = amax ? amax : decode;
    const float mean = encode_scale(largest[s]), difference = encode_scale(largest[pairs + s]);
#pragma omp parallel for schedule(static) num_threads(threads) if (size >= kParallelFrom)
    for (int64_t t = 0; t < tiles_in(size); ++t) {
      const PairTile tile(x, x + pairs * size, size, t);
      quantize_tile(tile.mean, out + t * kTile, tile.length / kBlock, mean);
      quantize_tile(tile.difference, out + pairs * size + t * kTile, tile.length / kBlock, difference);
    }
    decode[s] = 1.0f / mean, decode[pairs + s] = 1.0f / difference;
  }
}

inline void store_rounded(float& to, float x) { to = x; }
inline void store_rounded(bf16& to, float x) {
  const int32_t bits = as_int(x), magnitude = imin(bits & kMagnitude, kNaN);  // or a NaN could wrap
  store(to, round_to_bf16(magnitude) | (bits & ~kMagnitude));
}

template <typename T>
void rescale_pairs(T* sums, const float* alpha, const float* bias, int64_t pairs, int64_t rows,
                   int64_t columns, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (pairs * rows * columns >= kParallelFrom)
  for (int64_t row = 0; row < pairs * rows; ++row) {
    T* __restrict first = sums + row * columns;
    T* __restrict second = first + pairs * rows * columns;
    const float of_mean = alpha[row / rows], of_difference = alpha[pairs + row / rows];
#pragma omp simd
    for (int64_t n = 0; n < columns; ++n) {
      const float mean = as_float(load(first[n])) * of_mean + bias[n];
      const float difference = as_float(load(second[n])) * of_difference;
      store_rounded(first[n], mean + difference);
      store_rounded(second[n], mean - difference);
    }
  }
}

inline float e4m3_value(uint8_t byte) {
  const int bits = byte & 127;
  const float size = bits == 127 ? as_float(kNaN) : bits < 8 ? bits / 512.0f : as_float((bits + (120 << 3)) << 20);
  return byte & 128 ? -size : size;
}

// The value of the code in the lowest four bits.
inline float e2m1_value(uint32_t bits) {
  const int32_t code = bits & 7;
  const int32_t size = (code + (126 << 1) - (code == 1)) << 22 & -static_cast<int32_t>(code > 0);
  return as_float(size | (bits & 8) << 28);
}

template <typename Out>
void decode_blocks(const uint8_t* codes, const uint8_t* scales, Out* out, int64_t blocks, int threads) {
  prefer_huge_pages(out, blocks * kBlock);
  float scale_values[256];
  for (int byte = 0; byte < 256; ++byte) scale_values[byte] = e4m3_value(byte);
#pragma omp parallel for schedule(static) num_threads(threads) if (blocks * kBlock >= kParallelFrom)
  for (int64_t half = 0; half < 2 * blocks; ++half) {
    uint32_t eight;  // little-endian, so the first code is lowest
    memcpy(&eight, codes + 4 * half, 4);
    const float scale = scale_values[scales[half / 2]];
#pragma omp simd simdlen(8)
    for (int j = 0; j < 8; ++j) store(out[8 * half + j], as_int(e2m1_value(eight >> 4 * j) * scale));
  }
}

}  // namespace

// codes: [blocks, 8]; scales: [blocks]; out: [blocks, 16], fp32 or bf16, each code times its scale.
extern "C" void nvfp4_decode(const uint8_t* codes, const uint8_t* scales, void* out, bool out_is_bf16,
                             int64_t blocks, int threads) {
  if (out_is_bf16) decode_blocks(codes, scales, static_cast<bf16*>(out), blocks, threads);
  else decode_blocks(codes, scales, static_cast<float*>(out), blocks, threads);
}

// x: [samples, size], fp32 or bf16; amax: [samples]. With `paired`, here and below, x stands for the
// mean of its two halves, and after that half their difference.
extern "C" void nvfp4_amax(const void* x, bool x_is_bf16, float* amax, bool paired, int64_t samples,
                           int64_t size, int threads) {
  auto run = [=](auto* typed) {
    for (int64_t s = 0; s < (paired ? samples / 2 : samples); ++s)
      if (paired) pair_amax(typed + s * size, amax + s, samples / 2, size, threads);
      else amax[s] = sample_amax(typed + s * size, size, threads);
  };
  x_is_bf16 ? run(static_cast<const bf16*>(x)) : run(static_cast<const float*>(x));
}

// x, out: [samples, size], each fp32 or bf16; amax (or null, for that of x), decode: [samples].
extern "C" void nvfp4_operand(const void* x, bool x_is_bf16, void* out, bool out_is_bf16,
                              const float* amax, float* decode, bool paired, int64_t samples,
                              int64_t size, int threads) {
  auto apart = x_is_bf16 ? (out_is_bf16 ? quantize<bf16, bf16> : quantize<bf16, float>)
                         : (out_is_bf16 ? quantize<float, bf16> : quantize<float, float>);
  auto in_pairs = x_is_bf16 ? (out_is_bf16 ? quantize_pairs<bf16, bf16> : quantize_pairs<bf16, float>)
                            : (out_is_bf16 ? quantize_pairs<float, bf16> : quantize_pairs<float, float>);
  (paired ? in_pairs : apart)(x, out, amax, decode, samples, size, threads);
}

// sums: [2 * pairs, rows, columns], fp32 or bf16; alpha: [2 * pairs]; bias: [columns].
// Scales the products of the means and the differences, and turns them into the passes, in place.
extern "C" void nvfp4_rescale_pairs(void* sums, bool is_bf16, const float* alpha, const float* bias,
                                    int64_t pairs, int64_t rows, int64_t columns, int threads) {
  if (is_bf16) rescale_pairs(static_cast<bf16*>(sums), alpha, bias, pairs, rows, columns, threads);
  else rescale_pairs(static_cast<float*>(sums), alpha, bias, pairs, rows, columns, threads);
}

// columns, wanted: [16, rows]; feedback: [16, 16]; cost: [16]; scales: [rows].
// With `count` 0 the scales are `given`, `stride` apart. Otherwise `given` is NVFP4's global scale,
// and `count` block scales are tried, from `first` steps above the nearest.
extern "C" void round_block(float* columns, float* wanted, const float* feedback, const float* cost,
                            float* scales, const float* given, int64_t stride, int64_t rows,
                            int first, int count, int largest, int least_exponent,
                            int mantissa_bits, int threads) {
  constexpr int kRows = 64;  // are rounded side by side
  const float smallest_normal = as_float((127 + least_exponent) << 23);
  const float zero = count ? 0.0f : -0.0f;  // adding 0 drops the sign of -0, which E2M1 has not
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * kBlock >= kParallelFrom)
  for (int64_t row = 0; row < rows; row += kRows) {
    const int n = rows - row < kRows ? int(rows - row) : kRows;
    alignas(64) float x[kBlock][kRows], best[kBlock][kRows];
    alignas(64) float scale[kRows], loss[kRows], least[kRows], error[kRows];
    alignas(64) int32_t nearest[kRows] = {};
    for (int j = 0; j < kBlock; ++j)
      for (int i = 0; i < n; ++i)
        nearest[i] = imax(nearest[i], as_int(wanted[j * rows + row + i]) & kMagnitude);
    for (int i = 0; i < n; ++i) {
      const float s = round_to_grid(as_float(nearest[i]) / (6.0f * *given), 448.0f, 0x1p-6f, 3);
      nearest[i] = s < 0x1p-6f ? int32_t(s * 512) : (as_int(s) >> 20) - (120 << 3);
    }
    for (int tried = 0; tried < imax(count, 1); ++tried) {
      for (int i = 0; i < n; ++i) {
        const int byte = imin(imax(nearest[i] + first + tried, 1), 126);
        scale[i] = count ? e4m3_value(byte) * *given : given[(row + i) * stride];
        loss[i] = 0;
      }
      for (int j = 0; j < kBlock; ++j) memcpy(x[j], wanted + j * rows + row, 4 * n);
      for (int j = 0; j < kBlock; ++j) {
        for (int i = 0; i < n; ++i) {
          const float ratio = x[j][i] / scale[i];
          const float size = round_to_grid(ratio, largest, smallest_normal, mantissa_bits);
          const float with_sign = as_float(as_int(size) | (as_int(ratio) & ~kMagnitude));
          const float code = ratio == ratio ? with_sign + zero : ratio;
          const float value = code * scale[i], miss = x[j][i] - value;
          loss[i] += miss * miss * cost[j];
          error[i] = columns[j * rows + row + i] - value;
          x[j][i] = code;
        }
        for (int k = j + 1; k < kBlock; ++k)
          for (int i = 0; i < n; ++i) x[k][i] += feedback[j * kBlock + k] * error[i];
      }
      if (tried == 0) {
        memcpy(best, x, sizeof x), memcpy(least, loss, 4 * n), memcpy(scales + row, scale, 4 * n);
        continue;
      }
      for (int j = 0; j < kBlock; ++j)
        for (int i = 0; i < n; ++i) best[j][i] = loss[i] < least[i] ? x[j][i] : best[j][i];
      for (int i = 0; i < n; ++i)
        if (loss[i] < least[i]) least[i] = loss[i], scales[row + i] = scale[i];
    }
    for (int j = 0; j < kBlock; ++j)
      for (int i = 0; i < n; ++i) {
        wanted[j * rows + row + i] = best[j][i];
        columns[j * rows + row + i] -= best[j][i] * scales[row + i];
      }
  }
}
