// softmax(score(Q K)) V without the scores in memory: the online softmax keeps, for each row, the
// highest score so far and sums that are relative to it.
//
// `score(row, key, x)` turns products into scores in place. Q and K are loaded by (row or key,
// feature), and V by (feature, key).

INLINE float minus_infinity() { return __uint_as_float(0xff800000); }

// While every key is hidden the peak is -inf, and subtracting it would give NaN.
INLINE float weight(float score, float peak) {
  return __expf(score - (peak == minus_infinity() ? 0 : peak));
}

// `zeroes` is the model's guard, which makes zero of weights that are NaN. Their sums then hold NaN
// only where a value is not finite, as the model's do, and the total alone shows such a row.
INLINE float guarded(float weight, bool zeroes) { return zeroes ? fmaxf(weight, 0) : weight; }

// A row without weights is NaN, as Softmax makes it. Adding 0 drops the sign that a sum had.
INLINE float normalised(float sum, float factor, float total, bool zeroes) {
  return zeroes && !(total > 0) ? sum * 0 + 0 : sum * factor;
}

__device__ constexpr int padded(int size) { return size <= 32 ? 32 : size <= 64 ? 64 : 128; }

// Both cores hold scores as an mma does: rows g and g + 8, and keys 2t and 2t + 1 of every 8.
template <typename T>
struct TensorAttention {
  static constexpr int piece = 2, step = 2;
  static INLINE u32 column(int n) { return n * 8 + threadIdx.x % 4 * 2; }

  template <int Size, int N, typename Queries, typename Keys>
  static INLINE void scores(float (&s)[2][N], Queries queries, u32 top, Keys keys, u32 first) {
#pragma unroll
    for (int k = 0; k < Size; k += 16) {
      const Fragment q = load_fragment(queries, top, k);
#pragma unroll
      for (int n = 0; n < N; n += 4) mma<T>(s[0] + n, s[1] + n, q, load_fragment(keys, first + 4 * n, k));
    }
  }

  template <int M, int N, typename Values>
  static INLINE void accumulate(float (&sums)[2][M], float (&p)[2][N], Values values, u32 first) {
#pragma unroll
    for (int n = 0; n < N; n += 4) {
      Fragment weights;
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        weights.at[r] = pair_of<T>(p[r % 2][n + r / 2 * 2], p[r % 2][n + r / 2 * 2 + 1]);
      }
#pragma unroll
      for (int m = 0; m < M; m += 4) {
        mma<T>(sums[0] + m, sums[1] + m, weights, load_fragment(values, 4 * m, first + 4 * n));
      }
    }
  }
};

template <typename T>
struct ScalarAttention {
  static constexpr int piece = 4, step = 4;
  static INLINE u32 column(int n) { return n * 16 + threadIdx.x % 4 * 4; }

  template <int Size, int N, typename Queries, typename Keys>
  static INLINE void scores(float (&s)[2][N], Queries queries, u32 top, Keys keys, u32 first) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll 2
    for (u32 k = 0; k < Size; k += 4) {
      const Pack<float, 4> q[2] = {get<4>(queries.at(top + lane / 4, k)),
                                   get<4>(queries.at(top + lane / 4 + 8, k))};
#pragma unroll
      for (int n = 0; n < N; n += 2) {
        const u32 key = first + 4 * n + lane % 4 * 2;
        Pack<float, 4> pair[2];
        if constexpr (Keys::along_depth) {
          pair[0] = get<4>(keys.at(key, k)), pair[1] = get<4>(keys.at(key + 1, k));
        } else {
#pragma unroll
          for (int e = 0; e < 4; ++e) {
            const auto two = get<2>(keys.at(key, k + e));
            pair[0].at[e] = two.at[0], pair[1].at[e] = two.at[1];
          }
        }
#pragma unroll
        for (int e = 0; e < 16; ++e) {
          float& sum = s[e % 2][n + e / 2 % 2];
          sum = fmaf(q[e % 2].at[e / 4], pair[e / 2 % 2].at[e / 4], sum);
        }
      }
    }
  }

  template <int M, int N, typename Values>
  static INLINE void accumulate(float (&sums)[2][M], float (&p)[2][N], Values values, u32 first) {
#pragma unroll 1
    for (u32 owner = 0; owner < 4; ++owner) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const float upper = __shfl_sync(0xffffffff, p[0][n], owner, 4);
        const float lower = __shfl_sync(0xffffffff, p[1][n], owner, 4);
#pragma unroll
        for (int m = 0; m < M; m += 4) {
          const auto v = get<4>(values.at(column(m / 4), first + n / 2 * 8 + owner * 2 + n % 2));
#pragma unroll
          for (int e = 0; e < 4; ++e) {
            sums[0][m + e] = fmaf(upper, v.at[e], sums[0][m + e]);
            sums[1][m + e] = fmaf(lower, v.at[e], sums[1][m + e]);
          }
        }
      }
    }
  }
};

// A warp takes 16 rows. With fewer than 128 rows, the warps also split each tile of keys into
// slices, which meet at the end. V arrives while the scores are made, and the next K while V is used.
template <typename T, typename Core, int Rows, int Keys, int Size, int ValueSize, bool KeysAlongDepth,
          int ScoreWidth, int Height, int Width, int Bytes, typename LoadQ, typename LoadK,
          typename LoadV, typename Score, typename Finish>
INLINE void attend_tile(char (&arena)[Bytes], Index top, Index key_count, bool zeroes,
                        const LoadQ& load_q, const LoadK& load_k, const LoadV& load_v,
                        const Score& score, const Finish& finish) {
  using Q = Panel<T, Rows, padded(Size), true>;
  using K = Panel<T, Keys, padded(Size), KeysAlongDepth>;
  using V = Panel<T, padded(ValueSize), Keys, false>;
  using Results = Panel<float, Rows, padded(ValueSize), true, 1, Core::step>;
  constexpr int slices = block_threads / 2 / Rows, held = Keys / slices / 4;
  static_assert(Q::bytes + K::bytes + V::bytes <= Bytes && Results::bytes + 1024 <= Bytes);

  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 warp_top = warp % (Rows / 16) * 16, slice = warp / (Rows / 16);
  const u32 warp_first = slice * (Keys / slices), row = warp_top + lane / 4;
  const Q queries{arena};
  const K keys{arena + Q::bytes};
  const V values{arena + Q::bytes + K::bytes};
  Transfer<K, LoadK> to_keys;
  Transfer<V, LoadV> to_values;
  if (key_count) {
    Transfer<Q, LoadQ> to_queries;
    to_queries.begin(queries, load_q, top, 0);
    to_keys.begin(keys, load_k, 0, 0);
    commit_copies();
    to_queries.end(queries);
    to_keys.end(keys);
  }

  float sums[2][ValueSize / 4] = {}, totals[2] = {}, peaks[2] = {minus_infinity(), minus_infinity()};
#pragma unroll 1
  for (Index first = 0; first < key_count; first += Keys) {
    await_copies<0>();
    to_values.begin(values, load_v, 0, first);
    commit_copies();
    float s[2][held] = {};
    Core::template scores<Size>(s, queries, warp_top, keys, warp_first);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float peak = peaks[r];
#pragma unroll
      for (int n = 0; n < held; ++n) {
        const Index key = first + warp_first + n / 2 * 8 + lane % 4 * 2 + n % 2;
        if (n % ScoreWidth == 0) score(top + row + 8 * r, key, s[r] + n);
        if (key >= key_count) s[r][n] = minus_infinity();
        peak = fmaxf(peak, s[r][n]);
      }
      peak = fmaxf(peak, __shfl_xor_sync(0xffffffff, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(0xffffffff, peak, 2));
      const float decay = weight(peaks[r], peak);
      peaks[r] = peak, totals[r] *= decay;
#pragma unroll
      for (float& sum : sums[r]) sum *= guarded(decay, zeroes);
#pragma unroll
      for (float& x : s[r]) totals[r] += x = weight(x, peak), x = guarded(x, zeroes);
    }
    to_values.end(values);

    await_copies<0>();
    const bool more = first + Keys < key_count;
    if (more) to_keys.begin(keys, load_k, first + Keys, 0);
    commit_copies();
    Core::accumulate(sums, s, values, warp_first);
    if (more) to_keys.end(keys);
  }

  const Results results{arena};
  auto* shares = reinterpret_cast<float(*)[slices][Rows]>(arena + Results::bytes);
  __syncthreads();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    totals[r] += __shfl_xor_sync(0xffffffff, totals[r], 1);
    totals[r] += __shfl_xor_sync(0xffffffff, totals[r], 2);
    if (lane % 4 == 0) shares[0][slice][row + 8 * r] = peaks[r], shares[1][slice][row + 8 * r] = totals[r];
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float peak = peaks[r], total = 0;
#pragma unroll
    for (int n = 0; n < slices; ++n) peak = fmaxf(peak, shares[0][n][row + 8 * r]);
#pragma unroll
    for (int n = 0; n < slices; ++n) {
      total = fmaf(shares[1][n][row + 8 * r], weight(shares[0][n][row + 8 * r], peak), total);
    }
    const float factor = weight(peaks[r], peak) / total;
#pragma unroll
    for (float& sum : sums[r]) sum = normalised(sum, factor, total, zeroes || !key_count);
  }
#pragma unroll 1
  for (u32 turn = 0; turn < slices; ++turn) {
    if (turn == slice) {
#pragma unroll
      for (int n = 0; n < 2 * (ValueSize / 4 / Core::piece); ++n) {
        float* place = results.at(row + n % 2 * 8, Core::column(n / 2));
        Pack<float, Core::piece> sum = {};
        if (turn) sum = get<Core::piece>(place);
#pragma unroll
        for (int e = 0; e < Core::piece; ++e) sum.at[e] += sums[n % 2][n / 2 * Core::piece + e];
        put(place, sum);
      }
    }
    __syncthreads();
  }
  drain<Rows, 1, Height, Width>(results, top, 0, finish);
}

// One row, as in decoding: the time is that of reading the cache, which goes straight to registers.
// A team of `Lanes` threads takes every so many keys, and the teams meet at the end.
template <typename T, int Lanes, int Size, int ValueSize, typename LoadQ, typename LoadK,
          typename LoadV, typename Score, typename Finish>
INLINE void attend_row(Index row, Index key_count, bool zeroes, const LoadQ& load_q,
                       const LoadK& load_k, const LoadV& load_v, const Score& score,
                       const Finish& finish) {
  constexpr int width = VectorOf<LoadK>::width, value_width = VectorOf<LoadV>::width;
  constexpr int pieces = (Size - 1) / (Lanes * width) + 1;
  constexpr int value_pieces = (ValueSize - 1) / (Lanes * value_width) + 1;
  constexpr int teams = block_threads / Lanes, in_flight = pieces + value_pieces > 2 ? 1 : 4;
  static_assert(VectorOf<LoadQ>::width == width);
  __shared__ float peaks[teams], totals[teams];
  __shared__ float shares[value_pieces][value_width][block_threads + 32 / value_width];

  const u32 lane = threadIdx.x % Lanes, team = threadIdx.x / Lanes;
  Pack<T, width> q[pieces];
#pragma unroll
  for (int p = 0; p < pieces; ++p) q[p] = fetch(load_q(row, (p * Lanes + lane) * width));
  float sums[value_pieces][value_width] = {}, total = 0, peak = minus_infinity();
#pragma unroll 1
  for (Index first = 0; first < key_count; first += in_flight * teams) {
    Pack<T, width> k[in_flight][pieces];
    Pack<T, value_width> v[in_flight][value_pieces];
#pragma unroll
    for (int n = 0; n < in_flight; ++n) {
      const Index key = first + n * teams + team;
#pragma unroll
      for (int p = 0; p < pieces; ++p) k[n][p] = fetch(load_k(key, (p * Lanes + lane) * width));
#pragma unroll
      for (int p = 0; p < value_pieces; ++p) v[n][p] = fetch(load_v((p * Lanes + lane) * value_width, key));
    }
    float s[in_flight] = {}, highest = peak;
#pragma unroll
    for (int n = 0; n < in_flight; ++n) {
#pragma unroll
      for (int e = 0; e < pieces * width; ++e) {
        s[n] = fmaf(float(q[e / width].at[e % width]), float(k[n][e / width].at[e % width]), s[n]);
      }
      s[n] = across_row<Lanes, 0>(s[n], [](float a, float b) { return a + b; });
      score(row, first + n * teams + team, s + n);
      if (first + n * teams + team >= key_count) s[n] = minus_infinity();
      highest = fmaxf(highest, s[n]);
    }
    const float decay = weight(peak, highest);
    peak = highest, total *= decay;
#pragma unroll
    for (float& x : s) total += x = weight(x, peak), x = guarded(x, zeroes);
#pragma unroll
    for (int e = 0; e < value_pieces * value_width; ++e) {
      float& sum = sums[e / value_width][e % value_width];
      sum *= guarded(decay, zeroes);
#pragma unroll
      for (int n = 0; n < in_flight; ++n) {
        sum = fmaf(s[n], float(v[n][e / value_width].at[e % value_width]), sum);
      }
    }
  }

  if (lane == 0) peaks[team] = peak, totals[team] = total;
#pragma unroll
  for (int e = 0; e < value_pieces * value_width; ++e) {
    shares[e / value_width][e % value_width][threadIdx.x] = sums[e / value_width][e % value_width];
  }
  __syncthreads();
  if (threadIdx.x >= ValueSize) return;
  const u32 vector = threadIdx.x / value_width;
  const float* share = shares[vector / Lanes][threadIdx.x % value_width] + vector % Lanes;
  float sum = 0;
  total = 0;
#pragma unroll 4
  for (int n = 0; n < teams; ++n) peak = fmaxf(peak, peaks[n]);
#pragma unroll 4
  for (int n = 0; n < teams; ++n) {
    const float factor = weight(peaks[n], peak);
    total = fmaf(totals[n], factor, total);
    sum = fmaf(share[n * Lanes], guarded(factor, zeroes), sum);
  }
  sum = normalised(sum, 1 / total, total, zeroes || !key_count);
  finish(row, threadIdx.x, &sum);
}
