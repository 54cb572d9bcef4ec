// A norm of the left operand's rows, applied to the results:
//
//   ((x - mean) / deviation) W = (x W - mean * the sums of W's columns) / deviation
//
// So `x` is copied and multiplied as it is. Tensor cores find the sums while its tiles go by: a
// row's squares are on the diagonal of x times x, and plain sums are products with ones.
//
// Both the variance and that difference cancel for a row that lies far from zero. A block that
// finds one goes through the depth again, and takes the row's mean off each tile that arrives.

template <typename Shape, typename Core, bool Centres>
struct RowNorm {
  using T = typename Core::Left::Element;

  // `Warps` load the same `Count` things, and each takes some. If there are too few, some warps
  // repeat others' work: a branch around an mma would cost more.
  template <int Count, int Warps>
  struct Shared {
    static constexpr int takers = Count < Warps ? Count : Warps, own = Count / takers;
    u32 warp;
    INLINE u32 number(int n) const { return n * takers + warp % takers; }
    INLINE bool is_first() const { return warp < takers; }

    template <typename Item>
    INLINE u32 pick(int n, Item item) const {
      u32 found = item(n * takers);
#pragma unroll
      for (int other = 1; other < takers; ++other) {
        // From a conditional, the compiler would make an index into local memory.
        asm("{ .reg .pred p; setp.eq.u32 p, %2, %3; selp.b32 %0, %1, %0, p; }"
            : "+r"(found) : "r"(item(n * takers + other)), "r"(warp % takers), "r"(other));
      }
      return found;
    }
  };
  using Eights = Shared<2 * Core::high, Core::across>;  // Of rows.
  using Sixteens = Shared<Core::wide, Core::down>;      // Of columns.

  // It lies behind the results.
  struct Memory {
    float2 row_parts[Shape::slices][Shape::rows];  // The sum, and that of the squares.
    float2 rows[Shape::rows];                    // The mean, and the inverse deviation.
    float column_parts[Shape::slices][Shape::columns], columns[Shape::columns];
  };
  static_assert(sizeof(Memory) <= 6 << 10);

  float epsilon;
  bool is_repeat = false;
  float shift = 0;  // Of the row `threadIdx.x % Shape::rows`.
  float squares[Eights::own][2] = {}, sums[Eights::own][2] = {};
  float column_sums[Sixteens::own][2][2] = {};
  Eights eights{kept(threadIdx.x / 32 % Core::across)};
  Sixteens sixteens{kept(threadIdx.x / 32 / Core::across % Core::down)};

  // Halved, so that no difference overflows.
  INLINE float scale() const { return fabsf(shift) > 1 ? 0.5f : 1; }

  INLINE void prepare(typename Core::Left left, Index remaining) const {
    if (!Centres || !is_repeat) return;
    const u32 end = min(remaining, Index(Shape::depth));
#pragma unroll 1
    for (u32 k = threadIdx.x / Shape::rows; k < end; k += block_threads / Shape::rows) {
      T* x = left.at(threadIdx.x % Shape::rows, k);
      *x = T((float(*x) - shift) * scale());
    }
    __syncthreads();
  }

  INLINE void observe(const Fragment* a, const Fragment* b) {
    constexpr u32 ones = is_same<T, f16> ? 0x3c003c00 : 0x3f803f80;
#pragma unroll
    for (int n = 0; n < Eights::own; ++n) {
      const auto half = [&](int k) LAMBDA {
        return eights.pick(n, [&](int i) LAMBDA { return a[i / 2].at[i % 2 + 2 * k]; });
      };
      const Fragment x{{half(0), ones, half(1), ones}};
      mma<T, 1>(squares[n], sums[n], x, x);
    }
#pragma unroll
    for (int n = 0; n < Sixteens::own * Centres; ++n) {
      Fragment w;
#pragma unroll
      for (int r = 0; r < 4; ++r) w.at[r] = sixteens.pick(n, [&](int j) LAMBDA { return b[j].at[r]; });
      mma<T, 1>(column_sums[n][0], column_sums[n][1], w, {{ones, ones, ones, ones}});
    }
  }

  INLINE bool must_repeat(char* arena, Index depth) {
    Memory& memory = *reinterpret_cast<Memory*>(arena + Shape::Results::bytes);
    const u32 line = threadIdx.x % 32 / 4, place = threadIdx.x % 4, row = threadIdx.x % Shape::rows;
    __syncthreads();
#pragma unroll
    for (int n = 0; n < Eights::own; ++n) {
      if (eights.is_first() && place == line / 2) {
        memory.row_parts[Core::slice()][Core::top() + 8 * eights.number(n) + line] =
            line % 2 ? float2{sums[n][1], squares[n][1]} : float2{sums[n][0], squares[n][0]};
      }
    }
#pragma unroll
    for (int n = 0; n < 2 * Sixteens::own * Centres; ++n) {
      const u32 column = Core::first_column() + 16 * sixteens.number(n / 2) + n % 2 * 8 + line;
      if (sixteens.is_first() && place == 0) {
        memory.column_parts[Core::slice()][column] = column_sums[n / 2][n % 2][0];
      }
    }
    __syncthreads();
    float sum = 0, square = 0;
#pragma unroll
    for (const auto& parts : memory.row_parts) sum += parts[row].x, square += parts[row].y;
    const float mean = Centres ? sum / depth : 0, variance = square / depth - mean * mean;
    const float spread = (variance < 0 ? 0 : variance) + epsilon * scale() * scale();
    if (threadIdx.x < Shape::rows) memory.rows[row] = {mean, 1 / sqrtf(spread)};
    if constexpr (!Centres) return false;

    if (threadIdx.x < Shape::columns) {
      float total = 0;
#pragma unroll
      for (const auto& parts : memory.column_parts) total += parts[threadIdx.x];
      memory.columns[threadIdx.x] = total;
    }
    const bool is_far = !is_repeat && mean * mean > 16 * variance;
    if (!__syncthreads_or(is_far)) return false;
    *this = {epsilon, true, is_far ? float(T(mean)) : 0};
    return true;
  }

  template <int Height, int Width>
  INLINE void apply(const char* arena, u32 row, u32 column, float* results) const {
    const Memory& memory = *reinterpret_cast<const Memory*>(arena + Shape::Results::bytes);
    Pack<float, Width> totals{};
    if constexpr (Centres) totals = get<Width>(memory.columns + column);
#pragma unroll
    for (int n = 0; n < Height * Width; ++n) {
      const float2 own = memory.rows[row + n / Width];
      results[n] = (Centres ? fmaf(-own.x, totals.at[n % Width], results[n]) : results[n]) * own.y;
    }
  }
};
