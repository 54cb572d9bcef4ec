// A product with few rows, whose time is that of reading the right operand.
//
// A block takes `Columns` columns and splits the depth among its threads. The right operand goes
// straight to registers, and is on its way before the left one is computed, once for the block.

// This load stays before a barrier. With `.nc`, ptxas would be free to move it towards its use.
template <int Bytes>
INLINE void request(const void* from, u32* w) {
  const u64 address = __cvta_generic_to_global(from);
  if constexpr (Bytes == 16) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(address));
  } else if constexpr (Bytes == 8) {
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(address));
  } else if constexpr (Bytes == 4) {
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(address));
  } else if constexpr (Bytes == 2) {
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(w[0]) : "l"(address));
  } else {
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(w[0]) : "l"(address));
  }
}

template <typename T>
INLINE T requested(const void* from) {
  u32 words[(sizeof(T) + 3) / 4];
  request<sizeof(T)>(from, words);
  T item;
  memcpy(&item, words, sizeof item);
  return item;
}

// `N` quantised weights of one block, as they were loaded. See `bit_field` for the zero point.
template <int Bits, int N, typename Scale, typename Zero>
struct Codes {
  Pack<u32, N * Bits / 32> codes;
  Scale scale;
  Zero zero;
  u32 zero_shift;

  // Before the scale. Under the right exponent, a code's bits are a float where they lie.
  INLINE float at(int n) const {
    const u32 half = codes.at[n * Bits / 32] >> (n * Bits & 16), shift = n * Bits % 16;
    const u32 exponent = (150 - shift) << 23;
    float biased;  // As `half & mask | exponent`, it would take two instructions.
    asm("lop3.b32 %0, %1, %2, %3, 0xea;"
        : "=f"(biased) : "r"(half), "r"(((1 << Bits) - 1) << shift), "r"(exponent));
    const float bias = __uint_as_float(exponent), point = bit_field<Bits>(zero, zero_shift);
    return sizeof(Zero) == 1 ? biased - (bias + point) : biased - bias - point;
  }
};

// What a thread keeps of a loader's result until it multiplies.
template <typename Item> struct Held;

// In whole words, or the compiler would give each half a register of its own.
template <typename T, int N>
struct Held<Pack<T, N>> {
  static constexpr int width = N, in_word = 4 / sizeof(T);
  static constexpr bool is_scaled = false;
  u32 words[(N + in_word - 1) / in_word];
  INLINE void take(Pack<T, N> computed) { memcpy(words, &computed, sizeof computed); }
  INLINE float at(int n) const {
    T elements[in_word];
    memcpy(elements, words + n / in_word, 4);
    return float(elements[n % in_word]);
  }
  INLINE u32 pair(int n) const { return words[n / 2]; }
};

template <typename T, int N>
struct Held<Copy<T, N>> : Held<Pack<T, N>> {
  INLINE void take(Copy<T, N> copy) {
    for (u32& word : this->words) word = 0;
    if (copy.valid) request<sizeof(T) * N>(copy.from, this->words);
  }
};

template <int Bits, int N, typename Scale, typename Zero>
struct Held<Codes<Bits, N, Scale, Zero>> {
  static constexpr int width = N;
  static constexpr bool is_scaled = true;
  Codes<Bits, N, Scale, Zero> item;
  INLINE void take(Codes<Bits, N, Scale, Zero> codes) { item = codes; }
  INLINE float at(int n) const { return item.at(n); }
  INLINE u32 pair(int n) const {
    return pair_of<Scale>(at(n) * float(item.scale), at(n + 1) * float(item.scale));
  }
};

// A chunk of the left operand. A thread reads `Deep` neighbours, in pieces of up to 16 bytes,
// which are permuted so that the same piece of neighbouring threads lies in other banks.
template <typename T, int Rows, int Chunk, int Deep, bool UsesMma>
struct Staged {
  static constexpr int most = 16 / sizeof(T), piece = Deep < most ? Deep : most;
  static constexpr int odd_row = !UsesMma ? 0 : Deep == piece ? 4 : Deep / piece / 2;
  T elements[Rows][Chunk];

  INLINE T* at(u32 row, u32 k) {
    return elements[row] + (k ^ (k / (8 * most) % (Deep / piece) ^ row % 2 * odd_row) * most);
  }
};

// A thread has `Each` columns, which share what it reads of the left operand, and asks for `Ahead`
// vectors of each at once. Every loader is the right operand of a product of its own, and `finish`
// gets all their sums. `stage(first, staged)` stores the left operand from that depth on.
//
// With `UsesMma`, a thread's two streams are its rows of an mma's left operand, and the block's
// eight rows are the columns of the right one. A sum does not mind the order of its depth.
template <typename T, int Rows, int Columns, int Each, int Ahead, int Chunk, bool AlongDepth,
          bool UsesMma, typename Span, typename Stage, typename Finish, typename Loader,
          typename... Others>
INLINE void multiply_thin(Index top, Index left, Index depth, Span own, const Stage& stage,
                          const Finish& finish, const Loader& loader, const Others&... others) {
  using Vector = Held<decltype(loader(0, 0))>;
  constexpr int products = 1 + sizeof...(Others), streams = Each * products;
  constexpr int wide = AlongDepth ? 1 : Vector::width, deep = Vector::width / wide;
  constexpr int across = Columns / (Each * wide), slices = block_threads / across;
  constexpr int stride = slices * deep, span = Ahead * stride;
  constexpr int team = UsesMma ? 4 : AlongDepth && slices < 32 ? slices : 32;  // Of one warp.
  constexpr int parts = (AlongDepth ? slices : block_threads) / team;
  using Left = Staged<T, Rows, Chunk, deep, UsesMma>;
  static_assert(Chunk % span == 0 && (!UsesMma || (Rows == 8 && streams == 2)));
  __shared__ __align__(16) Left staged;
  __shared__ __align__(16) float partial[parts][products][Rows * Columns];

  const u32 warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4;
  const u32 slice = UsesMma      ? warp % parts * 4 + threadIdx.x % 4
                    : AlongDepth ? threadIdx.x % slices
                                 : threadIdx.x / across;
  const u32 column = UsesMma      ? warp / parts * 8 + quad
                     : AlongDepth ? threadIdx.x / slices
                                  : threadIdx.x % across * wide;
  Vector held[Ahead][streams];
  float sums[streams][Rows][wide] = {};

  const auto ask = [&](Index first) LAMBDA {
#pragma unroll
    for (int step = 0; step < Ahead; ++step) {
#pragma unroll
      for (int n = 0; n < Each; ++n) {
        const Index x = left + n * across + column, wanted = first + step * stride + slice * deep;
        const Index k = Span::is_split && wanted >= own.end ? depth : wanted;
        int stream = n * products;
        held[step][stream].take(loader(x, k));
        (held[step][++stream].take(others(x, k)), ...);
      }
    }
  };
  const auto accumulate = [&](const Vector (&vectors)[streams], u32 k) LAMBDA {
    float unscaled[streams][Rows][wide] = {};
    auto& into = Vector::is_scaled ? unscaled : sums;
#pragma unroll
    for (int start = 0; start < deep; start += Left::piece) {
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const auto a = get<Left::piece>(staged.at(row, k + start));
#pragma unroll
        for (int stream = 0; stream < streams; ++stream) {
#pragma unroll
          for (int e = 0; e < Left::piece * wide; ++e) {
            float& sum = into[stream][row][e % wide];
            sum = fmaf(float(a.at[e / wide]), vectors[stream].at(start + e), sum);
          }
        }
      }
    }
    if constexpr (Vector::is_scaled) {
#pragma unroll
      for (int n = 0; n < streams * Rows; ++n) {
        float& sum = sums[n / Rows][n % Rows][0];
        sum = fmaf(unscaled[n / Rows][n % Rows][0], float(vectors[n / Rows].item.scale), sum);
      }
    }
  };
  const auto accumulate_by_mma = [&](const Vector (&vectors)[streams], u32 k, bool is_inside) LAMBDA {
    if constexpr (UsesMma) {
#pragma unroll
      for (int start = 0; start < deep; start += 8) {
        Pack<u32, 4> rows{};
        if (is_inside) rows = get<4>(reinterpret_cast<const u32*>(staged.at(quad, k + start)));
#pragma unroll
        for (int n = 0; n < 8; n += 4) {
          const Vector &upper = vectors[0], &lower = vectors[1];
          const int at = start + n;
          mma<T, 1>(sums[0][0], sums[1][0],
                    {{upper.pair(at), lower.pair(at), upper.pair(at + 2), lower.pair(at + 2)}},
                    {{rows.at[n / 2], 0, rows.at[n / 2 + 1]}});
        }
      }
    }
  };

  if (own.end) ask(own.first);
#pragma unroll 1
  for (Index start = own.first; start < own.end; start += Chunk) {
    __syncthreads();  // At the start, it keeps ptxas from moving the weights' loads into the norm.
    stage(start, staged);
    __syncthreads();
#pragma unroll 1
    for (u32 first = 0; first < Chunk && start + first < own.end; first += span) {
#pragma unroll
      for (int step = 0; step < Ahead; ++step) {
        const u32 k = first + step * stride + slice * deep;
        if constexpr (UsesMma) accumulate_by_mma(held[step], k, start + k < own.end);
        else if (start + k < own.end) accumulate(held[step], k);
      }
      if (start + first + span < own.end) ask(start + first + span);
    }
  }

  constexpr int nearest = UsesMma ? team : AlongDepth ? 1 : across;
  const u32 part = (AlongDepth ? slice : threadIdx.x) / team;
  const u32 first_row = UsesMma ? threadIdx.x % 4 * 2 : 0;
#pragma unroll
  for (int stream = 0; stream < streams; ++stream) {
#pragma unroll
    for (int n = 0; n < (UsesMma ? 2 : Rows * wide); ++n) {
      float sum = sums[stream][n / wide][n % wide];
#pragma unroll
      for (int distance = nearest; distance < team; distance *= 2) {
        sum += __shfl_xor_sync(0xffffffff, sum, distance);
      }
      const u32 place = (first_row + n / wide) * Columns + stream / products * across + column;
      if (threadIdx.x % team < nearest) partial[part][stream % products][place + n % wide] = sum;
    }
  }
  __syncthreads();
  if (!own.template join<products * Rows * Columns, parts>(partial[0][0])) return;
#pragma unroll 1
  for (u32 place = threadIdx.x; place < Rows * Columns; place += block_threads) {
    float totals[products];
#pragma unroll
    for (int n = 0; n < products * parts; ++n) {
      const float share = partial[n / products][n % products][place];
      totals[n % products] = n < products ? share : totals[n % products] + share;
    }
    finish(top + place / Columns, left + place % Columns, totals);
  }
}
