// The two products of tiled attention, and how their operands get to shared memory.

// An [Outer, Depth] block of an operand. A head need be no power of two, so lines are kept out of
// each other's banks by padding. That also makes a fragment's address one register plus a constant.
template <typename T, int Outer, int Depth, bool AlongDepth>
struct Padded {
  using Element = T;
  static constexpr bool along_depth = AlongDepth;
  static constexpr int lines = AlongDepth ? Outer : Depth, length = AlongDepth ? Depth : Outer;
  static constexpr int chunk = 16 / sizeof(T), pitch = length + (AlongDepth ? chunk : 8);
  static constexpr int bytes = lines * pitch * sizeof(T);

  char* start;

  static INLINE u32 offset(u32 outer, u32 k) {
    return (AlongDepth ? outer * pitch + k : k * pitch + outer) * sizeof(T);
  }
  INLINE T* beyond(u32 from, u32 outer, u32 k) const {
    return reinterpret_cast<T*>(start + from + offset(outer, k));
  }
  INLINE T* at(u32 outer, u32 k) const { return beyond(0, outer, k); }
};

__device__ constexpr int power_reaching(int n) { return n <= 1 ? 1 : 2 * power_reaching((n + 1) / 2); }

// Fills a `Padded` block. `copy` does that by cp.async if it can. Otherwise the vectors wait in
// registers from `begin` to `end`, so they can be asked for while the block is still in use.
template <typename P, typename Loader>
struct Filling {
  static constexpr int width = VectorOf<Loader>::width, across = P::length / width;
  static constexpr int vector_bytes = width * sizeof(typename P::Element);
  static constexpr int most = vector_bytes < 4 ? 32 : 128 / vector_bytes;
  static constexpr int team = power_reaching(across) < most ? power_reaching(across) : most;
  static constexpr int teams = block_threads / team, pieces = (across + team - 1) / team;
  static constexpr int share = (P::lines + teams - 1) / teams * pieces;

  Pack<typename P::Element, width> held[share];

  template <typename Source>
  INLINE void begin(const Source& source) {
    if constexpr (!VectorOf<Loader>::is_async) {
      each([&](int n, u32 outer, u32 k, bool) LAMBDA { held[n] = fetch(source(outer, k)); });
    }
  }

  // No branch may lie between `begin` and this, or ptxas moves the loads behind it.
  INLINE void end(P block) const {
    if constexpr (!VectorOf<Loader>::is_async) {
      each([&](int n, u32 outer, u32 k, bool) LAMBDA { put(block.at(outer, k), held[n]); });
    }
  }

  template <typename Source>
  static INLINE void copy(P block, const Source& source) {
    if constexpr (VectorOf<Loader>::is_async) {
      each([&](int, u32 outer, u32 k, bool is_own) LAMBDA {
        if (is_own) copy_async(block.at(outer, k), source(outer, k));
      });
    }
  }

  // A team of threads has 128 bytes of a line, or else 64 and its neighbour the line four further.
  // A thread that is left over repeats the last vector.
  template <typename Visit>
  static INLINE void each(Visit visit) {
    u32 own = threadIdx.x / team;
    if constexpr (team * vector_bytes == 64 && teams % 8 == 0) {
      own = own / 8 * 8 + own % 2 * 4 + own / 2 % 4;
    }
#pragma unroll
    for (int n = 0; n < share; ++n) {
      const int first_line = n / pieces * teams, first_vector = n % pieces * team;
      u32 line = first_line + own, vector = first_vector + threadIdx.x % team;
      bool is_own = true;
      if (first_line + teams > P::lines) is_own &= line < P::lines, line = min(line, P::lines - 1);
      if (first_vector + team > across) is_own &= vector < across, vector = min(vector, across - 1);
      if constexpr (P::along_depth) visit(n, line, vector * width, is_own);
      else visit(n, vector * width, line, is_own);
    }
  }
};

// Both cores hold scores as an mma does: of every 16 rows, g and g + 8, and of every 8 keys, 2t and
// 2t + 1. A warp has `Stacks` times 16 rows, which share what it reads of K and V.
template <typename T, int Size, int Stacks>
struct TensorAttention {
  static constexpr int piece = 2, step = 2, depth = 32 / sizeof(T);
  static constexpr bool holds_queries = Stacks * Size * sizeof(T) <= 320;
  static INLINE u32 column(int n) { return n * 8 + threadIdx.x % 4 * 2; }

  // TF32 wants a thread's weights at depths t and t + 4, so the lines of V lie in that order.
  static INLINE u32 score_of_value(u32 line) {
    return is_same<T, float> ? line / 8 * 8 + line % 4 * 2 + line / 4 % 2 : line;
  }

  Fragment held[Size / depth][Stacks];

  template <typename Queries>
  INLINE void take(Queries queries, u32 top) {
#pragma unroll
    for (int n = 0; n < (holds_queries ? Size / depth * Stacks : 0); ++n) {
      held[n / Stacks][n % Stacks] = load_fragment(queries, top + n % Stacks * 16, n / Stacks * depth);
    }
  }

  template <int N, typename Queries, typename Keys>
  INLINE void scores(float (&s)[2 * Stacks][N], Queries queries, u32 top, Keys keys, u32 first) {
    const u32 offset = fragment_offset<Keys, true>(first, 0);
#pragma unroll
    for (int k = 0; k < Size; k += depth) {
      Fragment q[Stacks];
#pragma unroll
      for (int r = 0; r < Stacks; ++r) {
        q[r] = holds_queries ? held[k / depth][r] : load_fragment(queries, top + 16 * r, k);
      }
#pragma unroll
      for (int n = 0; n < N; n += 4) {
        const Fragment given = load_fragment_beyond<true>(keys, offset, 4 * n, k);
#pragma unroll
        for (int r = 0; r < Stacks; ++r) mma<T>(s[2 * r] + n, s[2 * r + 1] + n, q[r], given);
      }
    }
  }

  template <int M, int N, typename Values>
  INLINE void accumulate(float (&sums)[2 * Stacks][M], float (&p)[2 * Stacks][N], Values values,
                         u32 first) {
    const u32 offset = fragment_offset<Values, true>(0, first);
#pragma unroll
    for (int n = 0; n < N; n += depth / 4) {
      Fragment weights[Stacks];
#pragma unroll
      for (int e = 0; e < 4 * Stacks; ++e) {
        const float* own = p[e / 4 * 2 + e % 2] + n;
        u32& bits = weights[e / 4].at[e % 4];
        if constexpr (is_same<T, float>) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(own[e / 2 % 2]));
        else bits = pair_of<T>(own[e & 2], own[(e & 2) + 1]);
      }
#pragma unroll
      for (int m = 0; m < M; m += 4) {
        const Fragment given = load_fragment_beyond<true>(values, offset, 4 * m, 4 * n);
#pragma unroll
        for (int r = 0; r < Stacks; ++r) mma<T>(sums[2 * r] + m, sums[2 * r + 1] + m, weights[r], given);
      }
    }
  }
};

template <int Size>
struct ScalarAttention {
  static constexpr int piece = 4, step = 4;
  static constexpr bool holds_queries = false;
  static INLINE u32 column(int n) { return n * 16 + threadIdx.x % 4 * 4; }
  static INLINE u32 score_of_value(u32 line) { return line; }

  template <typename Queries>
  INLINE void take(Queries, u32) {}

  template <int N, typename Queries, typename Keys>
  INLINE void scores(float (&s)[2][N], Queries queries, u32 top, Keys keys, u32 first) {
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
  INLINE void accumulate(float (&sums)[2][M], float (&p)[2][N], Values values, u32 first) {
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
