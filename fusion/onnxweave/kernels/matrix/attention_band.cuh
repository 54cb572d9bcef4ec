// Leaves out the tiles of keys that a causal mask or a window is expected to hide.
//
// The expectation is never trusted. A tile is left out only if all its weights come to exactly zero,
// and if its values are finite, since zero times any other would be NaN. So the block reads the
// hidden keys and values once, without multiplying them. The largest key and query bound every
// product, and `hidden(row, key, x)` turns that bound into one on the score. If a row's own scores
// do not lie far above it, as when padding hides the whole row, the block goes on to those tiles.

struct HiddenKeys {
  static constexpr bool are_hidden = true, are_elsewhere = false;
  static constexpr float vanishing = -160;  // Two to this power is zero, even with subnormals.

  float ceiling;  // Of the hidden scores in this thread's row.

  // For any row of the block.
  INLINE bool might_count(float peak, float rate) const {
    return __syncthreads_or(!((ceiling - peak) * rate < vanishing));
  }
};

INLINE float number_or_infinity(float x) { return x == x ? x : -minus_infinity(); }

// The bits of a float's magnitude are in its order, and those of NaN come last.
template <typename T>
struct Largest {
  static constexpr int shift = 33 - 8 * sizeof(T);
  using Bits = typename Word<sizeof(T)>::type;

  u32 bits = 0;

  template <int N>
  INLINE void see(Pack<T, N> pack) {
    Bits each[N];
    memcpy(each, &pack, sizeof pack);
#pragma unroll
    for (const Bits one : each) bits = max(bits, u32(one) << shift);
  }

  INLINE float magnitude() const {
    const Bits own = bits >> shift;
    T number;
    memcpy(&number, &own, sizeof own);
    return number_or_infinity(float(number));
  }
};

// Each call needs a `room` of its own, with a float for each warp.
INLINE float highest_in_block(float x, float* room) {
  const auto higher = [](float a, float b) LAMBDA { return fmaxf(a, b); };
  x = across_row<32, 0>(x, higher);
  if (threadIdx.x % 32 == 0) room[threadIdx.x / 32] = x;
  __syncthreads();
  return across_row<block_threads / 32, 0>(room[threadIdx.x % (block_threads / 32)], higher);
}

// `hidden` takes `Width` keys at once. Unless `ByRow`, it gives the same for every row.
template <typename Form, int Width, bool ByRow, bool UsesProducts, typename LoadQ, typename LoadK,
          typename LoadV, typename Hidden>
INLINE HiddenKeys survey(char* arena, Tiles tiles, Index top, const LoadQ& load_q,
                         const LoadK& load_k, const LoadV& load_v, const Hidden& hidden) {
  if (!tiles.count) return {};
  auto* const rooms = reinterpret_cast<float(*)[block_threads / 32]>(arena);
  Largest<typename Form::Q::Element> query, key, value;
  if constexpr (UsesProducts) {
    Filling<typename Form::Q, LoadQ>::each(
        [&](int, u32 row, u32 k, bool) LAMBDA { query.see(fetch(load_q(top + row, k))); });
  }
#pragma unroll 2
  for (Index n = 0; n < tiles.count; ++n) {
    const Index first = tiles.at(n) * Form::keys;
    if constexpr (UsesProducts) {
      Filling<typename Form::K, LoadK>::each(
          [&](int, u32 at, u32 k, bool) LAMBDA { key.see(fetch(load_k(first + at, k))); });
    }
    Filling<typename Form::V, LoadV>::each(
        [&](int, u32 column, u32 at, bool) LAMBDA { value.see(fetch(load_v(column, first + at))); });
  }
  float bound = 0;
  if constexpr (UsesProducts) {  // With room for rounding.
    bound = highest_in_block(query.magnitude(), rooms[0]) * highest_in_block(key.magnitude(), rooms[1]);
    bound *= 1.01f * Form::size;
  }

  constexpr int lanes = ByRow ? block_threads / Form::rows : block_threads, vectors = Form::keys / Width;
  float ceiling = value.magnitude() < -minus_infinity() ? minus_infinity() : -minus_infinity();
#pragma unroll 4
  for (Index n = threadIdx.x % lanes; n < tiles.count * vectors; n += lanes) {
    float scores[Width];
#pragma unroll
    for (float& x : scores) x = bound;
    hidden(top + threadIdx.x / lanes, tiles.at(n / vectors) * Form::keys + n % vectors * Width, scores);
#pragma unroll
    for (const float x : scores) ceiling = fmaxf(ceiling, number_or_infinity(x));
  }
  if constexpr (!ByRow) ceiling = highest_in_block(ceiling, rooms[2]);
  __syncthreads();
  return {ceiling};
}
