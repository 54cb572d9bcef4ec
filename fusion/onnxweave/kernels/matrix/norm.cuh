// A norm of the left operand's rows, applied to the results:
//
//   ((x - mean) / deviation) W = (x W - mean * the sums of W's columns) / deviation
//
// So `x` is copied and multiplied as it is. Tensor cores find the sums while its tiles go by: a
// row's squares are on the diagonal of x times x, and plain sums are products with ones.
//
// Both the variance and that difference cancel for a row that lies far from zero. A block that
// finds one goes through the depth again, and takes the row's mean off each tile that arrives.

template <typename Shape, bool Centres>
struct RowNorm {
  // A warp takes 16 rows or columns, and every `turns`-th fragment of their depth.
  template <int Outer>
  struct Rota {
    static constexpr int warps = block_threads / 32, groups = Outer / 16;
    static constexpr int own = groups > warps ? groups / warps : 1, turns = warps * own / groups;
    static INLINE u32 turn() { return threadIdx.x / 32 / groups; }
    static INLINE u32 first(int n) { return (threadIdx.x / 32 % groups + n * warps) * 16; }

    template <typename P, typename Take>
    static INLINE void each(P panel, Take take) {
#pragma unroll
      for (u32 done = 0; done < Shape::depth; done += 16 * turns) {
        if (16 * turns > Shape::depth && 16 * turn() >= Shape::depth) return;
#pragma unroll
        for (int n = 0; n < own; ++n) take(n, load_fragment(panel, first(n), done + 16 * turn()));
      }
    }
  };
  using Rows = Rota<Shape::rows>;
  using Columns = Rota<Shape::columns>;

  // It lies behind the results.
  struct Memory {
    float2 row_parts[Rows::turns][Shape::rows];  // The sum, and that of the squares.
    float2 rows[Shape::rows];                    // The mean, and the inverse deviation.
    float column_parts[Columns::turns][Shape::columns], columns[Shape::columns];
  };
  static_assert(sizeof(Memory) <= 6 << 10);

  float epsilon;
  bool is_repeat = false;
  float shift = 0;  // Of the row `threadIdx.x % Shape::rows`.
  float squares[Rows::own][2][2] = {}, sums[Rows::own][2][2] = {};
  float column_sums[Columns::own][2][2] = {};

  // Halved, so that no difference overflows.
  INLINE float scale() const { return fabsf(shift) > 1 ? 0.5f : 1; }

  template <typename Left, typename Right>
  INLINE void observe(Left left, Right right, Index remaining) {
    using T = typename Left::Element;
    constexpr u32 ones = is_same<T, f16> ? 0x3c003c00 : 0x3f803f80;
    if (Centres && is_repeat) {
      const u32 end = min(remaining, Index(Shape::depth));
#pragma unroll 1
      for (u32 k = threadIdx.x / Shape::rows; k < end; k += block_threads / Shape::rows) {
        T* x = left.at(threadIdx.x % Shape::rows, k);
        *x = T((float(*x) - shift) * scale());
      }
      __syncthreads();
    }
    Rows::each(left, [&](int n, Fragment x) LAMBDA {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Fragment eight{{x.at[half], ones, x.at[half + 2], ones}};
        mma<T, 1>(squares[n][half], sums[n][half], eight, eight);
      }
    });
    if constexpr (Centres) {
      Columns::each(right, [&](int n, Fragment w) LAMBDA {
        mma<T, 1>(column_sums[n][0], column_sums[n][1], w, {{ones, ones, ones, ones}});
      });
    }
  }

  template <typename T>
  INLINE bool must_repeat(char* arena, Index depth) {
    Memory& memory = *reinterpret_cast<Memory*>(arena + Shape::Results::bytes);
    const u32 line = threadIdx.x % 32 / 4, place = threadIdx.x % 4, row = threadIdx.x % Shape::rows;
    __syncthreads();
#pragma unroll
    for (int n = 0; n < 2 * Rows::own; ++n) {
      const float *sum = sums[n / 2][n % 2], *square = squares[n / 2][n % 2];
      if (place == line / 2) {
        memory.row_parts[Rows::turn()][Rows::first(n / 2) + n % 2 * 8 + line] =
            line % 2 ? float2{sum[1], square[1]} : float2{sum[0], square[0]};
      }
    }
#pragma unroll
    for (int n = 0; n < 2 * Columns::own * Centres; ++n) {
      const u32 column = Columns::first(n / 2) + n % 2 * 8 + line;
      if (place == 0) memory.column_parts[Columns::turn()][column] = column_sums[n / 2][n % 2][0];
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
