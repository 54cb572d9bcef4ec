// GroupQueryAttention's cache: which rows a block has, and how they are fetched and written.

struct Divisor {
  u32 value, multiplier, shift;
  INLINE u32 into(u32 n) const { return divide(n, multiplier, shift); }
};

struct Operands {
  Tokens tokens;
  const T *past_key, *past_value;
  const i32* last_positions;
  T *result, *present_key, *present_value;
  float* shares;
  u32* counters;
  u32 queries, past_rows, present_rows, table_rows, most_parts;
  Divisor units, row_tiles;
};

// Lines in shared memory, swizzled or padded so that eight of them fall in different banks.
// Lines past `last` read as that one.
template <u32 Length, bool AlongDepth = true>
struct Lines {
  using Element = T;
  static constexpr bool along_depth = AlongDepth, is_swizzled = Length % 64 == 0;
  static constexpr u32 chunk = 8, pitch = Length + (is_swizzled ? 0 : 8);

  T* start;
  u32 last = ~0u;

  INLINE T* at(u32 outer, u32 k) const {
    const u32 line = min(AlongDepth ? outer : k, last), place = AlongDepth ? k : outer;
    return start + line * pitch + (is_swizzled ? place ^ line % 8 * 8 : place);
  }

  // Because of `last`, a place is no fixed number of bytes beyond another.
  static INLINE uint2 offset(u32 outer, u32 k) { return {outer, k}; }
  INLINE T* beyond(uint2 from, u32 outer, u32 k) const { return at(from.x + outer, from.y + k); }
};

// The keys of a unit, as rows of the present cache. Whatever the lengths say, they are in bounds.
struct Span {
  u32 position;         // Of the first new token in its sequence.
  u32 first, old, end;  // The first that is visible, the first new one, and past the last.
  u32 shift;            // How far the old ones move up: 1 if the oldest is evicted.
  u32 parts, length;    // `length` is that of a part.

  INLINE Span(const Operands& given, u32 sequence) {
    const i32 later = given.queries - 1;
    position = max(given.last_positions[sequence], later) - later;
    old = min(position, min(given.past_rows, given.present_rows - given.queries));
    shift = Form::evicts && position > old;
    end = old + given.queries;
    first = Form::window && !Form::evicts && old >= Form::window ? old + 1 - Form::window : 0;
    parts = 1;
    length = end - first;
    if (const u32 keys = length; keys > Form::tile) {  // As `_parts` in grouped.py.
      const u32 joinable = Form::free_parts + keys / Form::keys_of_a_join;
      const u32 wanted = min(min(given.most_parts, joinable), (keys - 1) / (Form::tile / 2) + 1);
      length = (keys - 1) / wanted + 1;
      parts = (keys - 1) / length + 1;
    }
  }

  // Where the next part ends. The spare parts of the grid are empty.
  INLINE u32 start_of(u32 part) const {
    return end - min(min(part + 1, parts) * length, end - first);
  }
};

// A unit's keys or its values. They go through one tile of shared memory.
struct Cache {
  const T* past;
  T* present;
  Lines<head_size> tile;
  bool is_rewritten;  // Whether this block must store the old rows too.
  Chunk held;         // See `rewrite`.

  // A thread keeps its place in the row and in the swizzle, so its addresses differ by constants.
  static constexpr u32 pass = block_threads / chunks / 8 * 8;
  static INLINE u32 own_row() { return threadIdx.x / chunks; }
  INLINE T* own_chunk(u32 top) const { return tile.at(top + own_row(), threadIdx.x % chunks * 8); }

  // With the distance of each of the thread's rows from its first.
  template <i32 MostRows, typename Visit>
  static INLINE void each_row(u32 rows, Visit visit) {
    const i32 left = own_row() < pass ? i32(rows - own_row()) : 0;
#pragma unroll
    for (i32 row = 0; row < MostRows; row += pass) {
      if (row < left) visit(row);
    }
  }

  // Only the old rows. The new ones are computed.
  INLINE void fetch(const Span& span, u32 top, u32 count) const {
    const u64 offset = u64(top + span.shift) * head_size + threadIdx.x * 8;
    u64 from = __cvta_generic_to_global(past + offset);
    u32 to = shared_address(own_chunk(0));
    asm volatile("" : "+l"(from), "+r"(to));  // Or they would be computed again for every copy.
    each_row<Form::tile>(min(count, span.old - top), [&](u32 row) LAMBDA {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, 16;"
                   :: "r"(to + row * tile.pitch * 2), "l"(from + row * head_size * 2) : "memory");
    });
    commit_copies();
  }

  // The tensor cores take 16 rows at a time, and a weight of zero does not cancel a NaN.
  INLINE void pad(u32 count) const {
    each_row<15>(-count % 16, [&](u32 row) LAMBDA { put(own_chunk(count + row), Chunk{}); });
  }

  // When rows move up, a tile's first row lands on the last that the next tile has yet to read. So
  // it is held back, and stored with that tile.
  INLINE void rewrite(const Span& span, u32 top, u32 count, bool holds) {
    if (!is_rewritten) return;
    T *from = own_chunk(0), *to = present + (u64(top) * head_size + threadIdx.x * 8);
    each_row<Form::tile>(count, [&](u32 row) LAMBDA {
      if (span.shift && row == 0 && own_row() == 0) {
        if (holds) store(to + count * head_size, held);
        held = get<8>(from);
      } else {
        store(to + row * head_size, get<8>(from + row * tile.pitch));
      }
    });
  }

  // Into a buffer of its own: the rows before the window are copied, and the unused ones cleared.
  INLINE void fill_around(const Span& span, u32 rows, u32 part, u32 parts) const {
    if (!is_rewritten || past == present) return;
    const u32 start = part * block_threads + threadIdx.x, step = parts * block_threads;
    constexpr u32 batch = 8;  // Of loads in flight.
#pragma unroll 1
    for (u32 first = start; first < span.first * chunks; first += batch * step) {
      Chunk found[batch];
      const auto place = [&](u32 n) LAMBDA { return first + n * step; };
#pragma unroll
      for (u32 n = 0; n < batch; ++n) {
        if (place(n) < span.first * chunks) found[n] = get<8>(past + place(n) * 8);
      }
#pragma unroll
      for (u32 n = 0; n < batch; ++n) {
        if (place(n) < span.first * chunks) store(present + place(n) * 8, found[n]);
      }
    }
#pragma unroll 1
    for (u32 n = span.end * chunks + start; n < rows * chunks; n += step) {
      store(present + n * 8, Chunk{});
    }
  }
};
