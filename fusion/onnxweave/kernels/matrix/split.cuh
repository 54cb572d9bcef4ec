// Sums that several blocks share. Each stores its part, and the last to finish adds up all of them
// in one fixed order. So no block waits for another, and every run gives the same bits.

// The counter wraps around to 0 by itself. The barriers extend its ordering to the whole block.
INLINE bool is_last_to_finish(u32* counter, u32 parts) {
  __syncthreads();
  u32 earlier = 0;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier) : "l"(__cvta_generic_to_global(counter)), "r"(parts - 1)
                 : "memory");
  }
  return __syncthreads_or(earlier == parts - 1);
}

// A block's stretch of the depth, if it has all of it.
struct Whole {
  static constexpr bool is_split = false;
  static constexpr Index first = 0;
  Index end;

  template <int Count, int Slices>
  INLINE bool join(float*) const { return true; }
};

// The blocks of a tile follow one another.
struct Stretch {
  static constexpr bool is_split = true;
  Index first, end;
  u32 part, parts;
  float* scratch;
  u32* counter;

  // `sums` are `Slices` lists of `Count` in shared memory, which the caller will add up. One block
  // of the tile gets true, and then finds the sums of the whole depth there.
  template <int Count, int Slices>
  INLINE bool join(float* sums) const {
    constexpr int width = Count % 4 ? 1 : 4, round = block_threads * width;
    constexpr int own = (Count + round - 1) / round, batch = (8 + own - 1) / own;
    using Floats = Pack<float, width>;
    using Bits = typename Word<sizeof(Floats)>::type;
    const auto add = [](Floats& total, Floats more) LAMBDA {
#pragma unroll
      for (int n = 0; n < width; ++n) total.at[n] += more.at[n];
    };
    if (parts == 1) return true;
    float* const shares = scratch + (blockIdx.x - part) * Count;
#pragma unroll 1
    for (u32 at = threadIdx.x * width; at < Count; at += round) {
      Floats total = get<width>(sums + at);
#pragma unroll
      for (int slice = 1; slice < Slices; ++slice) {
        add(total, get<width>(sums + slice * Count + at));
        put(sums + slice * Count + at, Floats{});
      }
      store(shares + part * Count + at, total);
    }
    if (!is_last_to_finish(counter, parts)) return false;
    const u32 at = threadIdx.x * width;
    const auto is_inside = [&](int n) LAMBDA { return Count % round == 0 || at + n * round < Count; };
    Floats totals[own] = {};
#pragma unroll 1
    for (u32 done = 0; done < parts; done += batch) {
      Bits words[batch * own] = {};
#pragma unroll
      for (int n = 0; n < batch * own; ++n) {
        const float* share = shares + (done + n / own) * Count + n % own * round + at;
        if (done + n / own < parts && is_inside(n % own)) {
          words[n] = __ldcg(reinterpret_cast<const Bits*>(share));
        }
      }
#pragma unroll
      for (int n = 0; n < batch * own; ++n) {
        Floats share;
        memcpy(&share, words + n, sizeof share);
        add(totals[n % own], share);
      }
    }
#pragma unroll
    for (int n = 0; n < own; ++n) {
      if (is_inside(n)) put(sums + n * round + at, totals[n]);
    }
    __syncthreads();
    return true;
  }
};
