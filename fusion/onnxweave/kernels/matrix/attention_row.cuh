// Attention for one row, as in decoding: the time is that of reading the cache, which goes straight
// to registers. A team of `Lanes` threads takes every so many keys, and the teams meet at the end.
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
