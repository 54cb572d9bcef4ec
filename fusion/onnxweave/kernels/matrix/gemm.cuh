// One tile of a product. See `Tile` in tiles.py.

template <int Rows, int Columns, int Depth, int Slices, int Stages, int TightStages>
struct Tile {
  static constexpr int rows = Rows, columns = Columns, depth = Depth;
  static constexpr int slices = Slices, stages = Stages, tight_stages = TightStages;
  static constexpr int share = Depth / Slices;  // Of a stage, for one slice of the threads.
  static constexpr int sums = Rows * Columns * Slices / block_threads;  // Of a thread.
  static constexpr int pass = Rows / ((sums + 31) / 32);  // Rows drained at once.
  using Results = Panel<float, Slices * pass, Columns, true, 1, 2>;
};

// See norm.cuh for what takes its place.
struct Unnormed {
  template <typename Left>
  INLINE void prepare(Left, Index) const {}
  INLINE void observe(const Fragment*, const Fragment*) const {}
  INLINE bool must_repeat(char*, Index) const { return false; }
  template <int Height, int Width>
  INLINE void apply(const char*, u32, u32, float*) const {}
};

// True fp32. A thread has up to 2 x 2 squares of 4 x 4 sums.
template <typename T, typename Shape, bool LeftAlongDepth, bool RightAlongDepth>
struct ScalarCore {
  using Left = Panel<T, Shape::rows, Shape::depth, LeftAlongDepth, 4>;
  using Right = Panel<T, Shape::columns, Shape::depth, RightAlongDepth, 4>;
  static constexpr int high = Shape::sums > (Shape::rows < Shape::columns ? 32 : 16) ? 2 : 1;
  static constexpr int wide = Shape::sums / (16 * high);
  static constexpr int down = Shape::rows / (4 * high), across = Shape::columns / (4 * wide);
  static_assert(down * across * Shape::slices == block_threads && is_same<T, float>);

  using Piece = Pack<float, 4>;
  float sums[4 * high][4 * wide] = {};

  static INLINE u32 slice() { return Shape::slices > 1 ? threadIdx.x / (down * across) : 0; }
  static INLINE u32 row(int square) { return (threadIdx.x / across % down + square * down) * 4; }
  static INLINE u32 column(int square) { return (threadIdx.x % across + square * across) * 4; }

  template <typename P>
  static INLINE void load_square(float (*square)[4], P panel, u32 outer, u32 k) {
#pragma unroll
    for (int line = 0; line < 4; ++line) {
      const auto four = get<4>(P::along_depth ? panel.at(outer + line, k) : panel.at(outer, k + line));
#pragma unroll
      for (int n = 0; n < 4; ++n) (P::along_depth ? square[line][n] : square[n][line]) = four.at[n];
    }
  }

  INLINE void multiply(Left left, Right right, Unnormed) {
#pragma unroll 2
    for (u32 step = 0; step < Shape::share; step += 4) {
      const u32 k = slice() * Shape::share + step;
      float a[4 * high][4], b[4 * wide][4];
#pragma unroll
      for (int i = 0; i < high; ++i) load_square(a + 4 * i, left, row(i), k);
#pragma unroll
      for (int j = 0; j < wide; ++j) load_square(b + 4 * j, right, column(j), k);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
#pragma unroll
        for (int i = 0; i < 4 * high; ++i) {
#pragma unroll
          for (int j = 0; j < 4 * wide; ++j) sums[i][j] = fmaf(a[i][n], b[j][n], sums[i][j]);
        }
      }
    }
  }

  template <typename Keep>
  INLINE void spill(Keep keep) const {
#pragma unroll
    for (int i = 0; i < 4 * high; ++i) {
#pragma unroll
      for (int j = 0; j < wide; ++j) {
        const float* s = sums[i] + 4 * j;
        keep(row(i / 4) + i % 4, column(j), Piece{{s[0], s[1], s[2], s[3]}});
      }
    }
  }
};

// A warp has high x wide squares of 16 x 16 sums.
template <typename T, typename Shape, bool LeftAlongDepth, bool RightAlongDepth>
struct TensorCore {
  // Without ldmatrix, a warp reads 32 bytes from each of four lines.
  template <int Outer, bool AlongDepth>
  using Side = Panel<T, Outer, Shape::depth, AlongDepth, 1, sizeof(T) == 4 && !AlongDepth ? 2 : 1>;
  using Left = Side<Shape::rows, LeftAlongDepth>;
  using Right = Side<Shape::columns, RightAlongDepth>;
  static constexpr int warps = block_threads / 32 / Shape::slices;
  static constexpr int wide = Shape::sums > 64 ? 4 : Shape::sums > 16 || warps == 1 ? 2 : 1;
  static constexpr int across = Shape::columns / (16 * wide), down = warps / across;
  static constexpr int high = Shape::rows / (16 * down), step = 32 / sizeof(T);
  static_assert(high * 16 * down == Shape::rows && Shape::share % step == 0);

  using Piece = Pack<float, 2>;
  float sums[2 * high][4 * wide] = {};

  static INLINE u32 slice() { return Shape::slices > 1 ? threadIdx.x / 32 / warps : 0; }
  static INLINE u32 top() { return threadIdx.x / 32 / across % down * high * 16; }
  static INLINE u32 first_column() { return threadIdx.x / 32 % across * wide * 16; }

  u32 left_offset = kept(fragment_offset<Left, false>(top(), slice() * Shape::share));
  u32 right_offset = kept(fragment_offset<Right, true>(first_column(), slice() * Shape::share));

  template <typename Norm>
  INLINE void multiply(Left left, Right right, Norm& norm) {
#pragma unroll
    for (int k = 0; k < Shape::share; k += step) {
      Fragment a[high], b[wide];
#pragma unroll
      for (int i = 0; i < high; ++i) a[i] = load_fragment_beyond<false>(left, left_offset, 16 * i, k);
#pragma unroll
      for (int j = 0; j < wide; ++j) b[j] = load_fragment_beyond<true>(right, right_offset, 16 * j, k);
#pragma unroll
      for (int i = 0; i < high; ++i) {
#pragma unroll
        for (int j = 0; j < wide; ++j) mma<T>(sums[2 * i] + 4 * j, sums[2 * i + 1] + 4 * j, a[i], b[j]);
      }
      norm.observe(a, b);
    }
  }

  template <typename Keep>
  INLINE void spill(Keep keep) const {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * high; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * wide; ++j) {
        keep(top() + 8 * i + lane / 4, first_column() + 8 * j + lane % 4 * 2,
             Piece{{sums[i][2 * j], sums[i][2 * j + 1]}});
      }
    }
  }
};

// Without `is_roomy`, the arena holds only the tile's tight stages.
template <typename Shape, typename Core, int Height, int Width, typename Span, typename Norm,
          typename LoadLeft, typename LoadRight, typename Finish>
INLINE void multiply_tile(char* arena, bool is_roomy, Index top, Index left, Span span, Norm norm,
                          const LoadLeft& load_left, const LoadRight& load_right,
                          const Finish& finish) {
  using Left = typename Core::Left;
  using Right = typename Core::Right;
  constexpr int stage_bytes = Left::bytes + Right::bytes;
  const u32 lead = (is_roomy ? Shape::stages : Shape::tight_stages) - 1;
  const Index steps = (span.end - span.first + Shape::depth - 1) / Shape::depth;

  Core core;
  Transfer<Left, LoadLeft> to_left;
  Transfer<Right, LoadRight> to_right;
#pragma unroll 1
  do {
    core = {};
    u32 filled = 0;
    // Step n fills the stage that step n - 1 multiplied, and multiplies what step n - lead fetched.
#pragma unroll 1
    for (Index step = 0; step < steps + lead; ++step) {
      const u32 ready = filled == stage_bytes * lead ? 0 : filled + stage_bytes;
      const Left next_left{arena + filled}, ready_left{arena + ready};
      const Right next_right{arena + filled + Left::bytes}, ready_right{arena + ready + Left::bytes};
      const Index k = span.first + step * Shape::depth;
      if (step >= lead) {
        if (is_roomy || Shape::stages == Shape::tight_stages) await_own_copies<Shape::stages - 2>();
        else await_own_copies<Shape::tight_stages - 2>();
        __syncthreads();
      }
      if (step < steps) {
        to_left.begin(next_left, load_left, top, k);
        to_right.begin(next_right, load_right, left, k);
      }
      commit_copies();  // Even if there were none, because waiting counts groups.
      if (step >= lead) {
        norm.prepare(ready_left, span.end + lead * Shape::depth - k);
        core.multiply(ready_left, ready_right, norm);
      }
      if (step < steps) {
        to_left.end(next_left);
        to_right.end(next_right);
      }
      filled = ready;
    }
  } while (norm.must_repeat(arena, span.end));

  const typename Shape::Results results{arena};
#pragma unroll 1
  for (u32 first = 0; first < Shape::rows; first += Shape::pass) {
    __syncthreads();
    core.spill([&](u32 row, u32 column, typename Core::Piece sums) LAMBDA {
      if (Shape::pass == Shape::rows || row - first < Shape::pass) {
        put(results.at(Core::slice() * Shape::pass + row - first, column), sums);
      }
    });
    __syncthreads();
    constexpr int count = Shape::pass * Shape::columns;
    if (!span.template join<count, Shape::slices>(reinterpret_cast<float*>(arena))) return;
    drain<Shape::pass, Shape::slices, Height, Width>(
        results, first, 0, [&](u32 row, u32 column, float* sums) LAMBDA {
          norm.template apply<Height, Width>(arena, row, column, sums);
          finish(top + row, left + column, sums);
        });
  }
}
