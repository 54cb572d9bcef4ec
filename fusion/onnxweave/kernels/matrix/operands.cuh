// How operands reach a matrix kernel, and how its results leave it.
//
// The generated code gives each kernel lambdas. A loader takes (outer, k), where outer is a row of
// the left operand or a column of the right one, and returns the vector that starts there: as a
// `Copy` if it lies in memory as it is, or else computed, as a `Pack`. Past the edges it is zero.

#define LAMBDA __attribute__((always_inline))

constexpr bool has_async_copy = __CUDA_ARCH__ >= 800;

template <typename T, int N>
struct Copy {
  const T* from;  // Within a tensor even if nothing is to be read.
  bool valid;
};

template <typename Item> struct Vector;
template <typename T, int N> struct Vector<Pack<T, N>> {
  static constexpr int width = N;
  static constexpr bool is_async = false;
};
template <typename T, int N> struct Vector<Copy<T, N>> {
  static constexpr int width = N;
  static constexpr bool is_async = has_async_copy && sizeof(T) * N >= 4;
};
template <typename Loader> __device__ const Loader& some();
template <typename Loader> using VectorOf = Vector<decltype(some<Loader>()(0, 0))>;

template <typename T, int N> INLINE Pack<T, N> fetch(Pack<T, N> pack) { return pack; }

template <typename T, int N>
INLINE Pack<T, N> fetch(Copy<T, N> copy) {
  using W = typename Word<sizeof(T) * N>::type;
  W word{};
  if (copy.valid) word = __ldg(reinterpret_cast<const W*>(copy.from));
  Pack<T, N> pack;
  memcpy(&pack, &word, sizeof pack);
  return pack;
}

// ---- Shared memory ----

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <int N, typename T>
INLINE Pack<T, N> get(const T* from) {
  const auto word = *reinterpret_cast<const typename Word<sizeof(T) * N>::type*>(from);
  Pack<T, N> pack;
  memcpy(&pack, &word, sizeof pack);
  return pack;
}

template <typename T, int N>
INLINE void put(T* to, Pack<T, N> pack) {
  typename Word<sizeof(T) * N>::type word;
  memcpy(&word, &pack, sizeof word);
  *reinterpret_cast<decltype(word)*>(to) = word;
}

template <typename T, int N>
INLINE void copy_async(T* to, Copy<T, N> copy) {
  constexpr int bytes = sizeof(T) * N;
  const u32 target = shared_address(to), read = copy.valid ? bytes : 0;  // The rest is zeroed.
  const u64 source = __cvta_generic_to_global(copy.from);
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(target), "l"(source), "r"(read) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 :: "r"(target), "l"(source), "r"(read), "n"(bytes) : "memory");
  }
}

INLINE void commit_copies() {
  if constexpr (has_async_copy) asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int Pending>
INLINE void await_own_copies() {
  if constexpr (has_async_copy) asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory");
}

// The barrier is what shows a thread's copies to the others.
template <int Pending>
INLINE void await_copies() {
  await_own_copies<Pending>();
  __syncthreads();
}

// An [Outer, Depth] block of an operand, whose lines run along the axis that memory does.
//
// The 16-byte chunks of a line are permuted by `Step` more every `Period` lines, so that the lines
// which a warp reads together fall in different banks. Lines that share 128 bytes are permuted
// alike, which is what makes it a permutation.
template <typename T, int Outer, int Depth, bool AlongDepth, int Period = 1, int Step = 1>
struct Panel {
  using Element = T;
  static constexpr bool along_depth = AlongDepth;
  static constexpr int lines = AlongDepth ? Outer : Depth, length = AlongDepth ? Depth : Outer;
  static constexpr int bytes = Outer * Depth * sizeof(T), chunk = 16 / sizeof(T);
  static constexpr int period = Period * length >= 8 * chunk ? Period : 8 * chunk / length;
  static_assert((length & (length - 1)) == 0 && length >= 4 * chunk);

  char* start;

  static INLINE u32 offset(u32 outer, u32 k) {
    const u32 line = AlongDepth ? outer : k, place = AlongDepth ? k : outer;
    const u32 number = (line * (length / chunk) + place / chunk) ^ (line / period * Step % 8);
    return number * 16 + place % chunk * sizeof(T);
  }

  INLINE T* at(u32 outer, u32 k) const { return reinterpret_cast<T*>(start + offset(outer, k)); }

  // For constants that have no bit in common with the indices of `from`. The permutation is linear
  // in those bits, so one register serves all of a thread's places.
  INLINE T* beyond(u32 from, u32 outer, u32 k) const {
    const u32 further = offset(outer, k);
    return reinterpret_cast<T*>(start + (from ^ further & 0x70) + (further & ~0x70));
  }
};

// Else the compiler saves the register, and derives it from the thread's index in each step.
INLINE u32 kept(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Fills a panel. Between `begin` and `end` the data is on its way, by cp.async or in registers.
template <typename P, typename Loader>
struct Transfer {
  static constexpr int width = VectorOf<Loader>::width, across = P::length / width;
  static constexpr int vectors = P::lines * across;
  static constexpr int share = (vectors + block_threads - 1) / block_threads;

  Pack<typename P::Element, width> held[share];

  // A thread keeps its place in the line, so that what depends on the place is computed once.
  static_assert(block_threads % across == 0);
  static constexpr int outer_step = P::along_depth ? block_threads / across : 0;
  static constexpr int depth_step = P::along_depth ? 0 : block_threads / across;
  const u32 line = kept(threadIdx.x / across), number = kept(threadIdx.x % across);
  const u32 outer = P::along_depth ? line : number * width, k = P::along_depth ? number * width : line;
  const u32 offset = kept(P::offset(outer, k));

  INLINE void begin(P panel, const Loader& loader, Index first_outer, Index first_k) {
    __builtin_assume(number < across && line < block_threads / across);
#pragma unroll
    for (int n = 0; n < share && has(n); ++n) {
      const auto item = loader(first_outer + outer + n * outer_step, first_k + k + n * depth_step);
      if constexpr (VectorOf<Loader>::is_async) copy_async(target(panel, n), item);
      else held[n] = fetch(item);
    }
  }

  INLINE void end(P panel) const {
    if (VectorOf<Loader>::is_async) return;
#pragma unroll
    for (int n = 0; n < share && has(n); ++n) put(target(panel, n), held[n]);
  }

  static INLINE bool has(int n) {
    return (n + 1) * block_threads <= vectors || n * block_threads + threadIdx.x < vectors;
  }

  INLINE auto* target(P panel, int n) const {
    return panel.beyond(offset, n * outer_step, n * depth_step);
  }
};

// Hands the sum of `Slices` blocks of results to `finish`, in patches of Height x Width.
//
// Going through shared memory frees the stores from the layout of the accumulators: a warp takes 32
// neighbouring columns, and with a height of 4 a transposed store fills its sectors too.
template <int Rows, int Slices, int Height, int Width, typename Results, typename Finish>
INLINE void drain(Results results, Index top, Index left, const Finish& finish) {
  constexpr int across = 32 / Width, strips = Results::length / 32;
  const u32 lane = threadIdx.x % 32;
#pragma unroll 1
  for (u32 n = threadIdx.x / 32; n < Rows / (Width * Height) * strips; n += block_threads / 32) {
    const u32 row = (n / strips * Width + lane / across) * Height;
    const u32 column = n % strips * 32 + lane % across * Width;
    float sums[Height * Width];
#pragma unroll
    for (int slice = 0; slice < Slices; ++slice) {
#pragma unroll
      for (int y = 0; y < Height; ++y) {
        const auto part = get<Width>(results.at(slice * Rows + row + y, column));
#pragma unroll
        for (int x = 0; x < Width; ++x) {
          sums[y * Width + x] = slice ? sums[y * Width + x] + part.at[x] : part.at[x];
        }
      }
    }
    finish(top + row, left + column, sums);
  }
}
