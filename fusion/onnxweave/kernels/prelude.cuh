// What every generated kernel can use. It includes no header: NVRTC then needs no CUDA toolkit.

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__

// ---- Memory ----

struct f16 {
  u16 bits;
  f16() = default;
  INLINE explicit f16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  INLINE explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

// Rounded by hand, to nearest even: sm_75 has no conversion to bf16.
struct bf16 {
  u16 bits;
  bf16() = default;
  INLINE explicit bf16(float x) {
    u32 wide = __float_as_uint(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  INLINE explicit operator float() const { return __uint_as_float(u32(bits) << 16); }
};

template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
  T at[N];
};

// Left to itself, the compiler may split an access to a struct into one for each element.
template <int Bytes> struct Word;
template <> struct Word<2> { using type = u16; };
template <> struct Word<4> { using type = u32; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

template <int N, typename T>
INLINE Pack<T, N> load(const T* from) {
  using W = typename Word<sizeof(T) * N>::type;
  W word = __ldg(reinterpret_cast<const W*>(from));
  Pack<T, N> pack;
  memcpy(&pack, &word, sizeof pack);
  return pack;
}

template <int N, typename T>
INLINE void store(T* to, Pack<T, N> pack) {
  using W = typename Word<sizeof(T) * N>::type;
  W word;
  memcpy(&word, &pack, sizeof word);
  __stwb(reinterpret_cast<W*>(to), word);
}

// ---- Indices: see `reciprocal` in sizes.py ----

INLINE u32 divide(u32 n, u32 multiplier, u32 shift) { return __umulhi(2 * n, multiplier) >> shift; }
INLINE u64 divide(u64 n, u64 multiplier, u64 shift) {
  return __umul64hi(2 * n, multiplier) >> u32(shift);
}

// ---- Arithmetic. Integers wrap around, and NaN passes through. ----

template <typename T> constexpr bool is_float = T(0.5) != T(0) && T(0.5) != T(1);
template <typename T> struct Wrapping { using type = u32; };
template <> struct Wrapping<i64> { using type = u64; };
template <> struct Wrapping<u64> { using type = u64; };
template <> struct Wrapping<float> { using type = float; };
template <> struct Wrapping<double> { using type = double; };
template <typename T> using wrapping = typename Wrapping<T>::type;

template <typename T> INLINE T add(T a, T b) { return wrapping<T>(a) + wrapping<T>(b); }
template <typename T> INLINE T subtract(T a, T b) { return wrapping<T>(a) - wrapping<T>(b); }
template <typename T> INLINE T multiply(T a, T b) { return wrapping<T>(a) * wrapping<T>(b); }
template <typename T> INLINE T negate(T a) { return -wrapping<T>(a); }
// Of 0 and -0, these give `a`.
template <typename T> INLINE T larger(T a, T b) { return b > a || b != b ? b : a; }
template <typename T> INLINE T smaller(T a, T b) { return b < a || b != b ? b : a; }

template <typename T>
INLINE T magnitude(T a) {
  if constexpr (is_float<T>) return fabs(a);
  else return a < 0 ? negate(a) : a;
}

// From the remainder with the dividend's sign to the one with the divisor's.
template <typename T>
INLINE T floored_remainder(T remainder, T divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

template <typename T>
INLINE T integer_power(T base, i64 exponent) {
  if (exponent < 0 && magnitude(base) != 1) return 0;
  T result = 1;
  for (u64 left = magnitude(exponent); left; left >>= 1, base = multiply(base, base)) {
    if (left & 1) result = multiply(result, base);
  }
  return result;
}

// ONNX leaves a float outside the integer's range undefined. Narrow and unsigned types wrap
// around, as they do in ORT's CPU provider.
template <typename To, typename From>
INLINE To convert(From x) {
  if constexpr (!is_float<From> || is_float<To> || To(2) == To(1)) return To(x);
  else if constexpr (sizeof(To) < 4) return To(i32(x));
  else if constexpr (To(-1) < 0) return To(x);
  else return x < 0 || sizeof(To) == 4 ? To(i64(x)) : To(x);
}

// A quantised number. One that has a float's type, as a zero point may, is not packed.
template <int Bits, typename T>
INLINE float bit_field(T packed, u32 shift) {
  if constexpr (sizeof(T) == 1) return packed >> shift & ((1 << Bits) - 1);
  else return float(packed);
}

// ---- Activations ----

template <typename T> INLINE T unit_clamp(T x) { return x < 0 ? T(0) : x > 1 ? T(1) : x; }
template <typename T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
template <typename T> INLINE T softplus(T x) { return (x > 0 ? x : T(0)) + log1p(exp(-fabs(x))); }
template <typename T> INLINE T gelu(T x) { return T(0.5) * x * (1 + erf(x * T(0.7071067811865476))); }

// Half the instructions of erf. The normal distribution's tail is 26.2.17 of Abramowitz and Stegun,
// whose error of 7.5e-8 is about that of rounding 1 + erf.
INLINE float gelu(float x) {
  float t, density;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(t) : "f"(fmaf(fabsf(x), 0.2316419f, 1)));
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(density) : "f"(fmaf(x, x * -0.72134752f, -1.32574806f)));
  const float high = fmaf(fmaf(1.330274429f, t, -1.821255978f), t, 1.781477937f);
  const float tail = fmaf(fmaf(high, t, -0.356563782f), t, 0.319381530f) * t * density;
  return x * (x > 0 ? 1 - tail : tail);
}

template <typename T>
INLINE T tanh_gelu(T x) {
  return T(0.5) * x * (1 + tanh(x * fma(T(0.035677408136300125) * x, x, T(0.7978845608028654))));
}

// ---- Reductions. Every thread of the block must call, and each gets its row's result. ----

template <typename T> INLINE T larger_number(T a, T b) { return b > a || a != a ? b : a; }
template <typename T> INLINE T smaller_number(T a, T b) { return b < a || a != a ? b : a; }

// A row belongs to `threads` consecutive threads, a power of two. `Threads` is that number, or 0 if
// only the host knows it. `Id` keeps the memory of two reductions apart.
template <int Threads, int Id, typename T, typename Combine>
INLINE T across_row(T x, Combine combine, u32 threads = Threads) {
#pragma unroll(Threads ? 8 : 1)
  for (u32 distance = (threads < 32 ? threads : 32) / 2; distance; distance /= 2) {
    x = combine(x, T(__shfl_xor_sync(0xffffffff, +x, distance)));
  }
  if constexpr (Threads == 0 || Threads > 32) {
    __shared__ T warps[block_threads / 32];
    if (threads > 32) {
      if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
      __syncthreads();
      const T* team = warps + (threadIdx.x & -threads) / 32;
      x = team[0];
#pragma unroll(Threads ? 8 : 1)
      for (u32 warp = 1; warp < threads / 32; ++warp) x = combine(x, team[warp]);
    }
  }
  return x;
}

// Consecutive threads have consecutive rows.
template <int Threads, int Id, typename T, typename Combine>
INLINE T across_strided_row(T x, Combine combine, u32 threads = Threads) {
  if constexpr (Threads != 1) {
    const u32 rows = block_threads / threads, row = threadIdx.x & (rows - 1);
    __shared__ T shares[block_threads];
    shares[threadIdx.x] = x;
    __syncthreads();
    x = shares[row];
#pragma unroll(Threads ? 32 : 1)
    for (u32 n = 1; n < threads; ++n) x = combine(x, shares[n * rows + row]);
  }
  return x;
}
