// GroupQueryAttention for few queries, in one launch. grouped.py defines `Form`.
//
// A unit is one head of K and V in one sequence, with up to `Form::rows` of the queries' heads that
// share it. Its keys are cut into parts, one for each block, and the last block to finish joins them.
// Parts and their tiles count back from the newest key, so all new keys are in the first tile.

constexpr u32 head_size = Form::head_size, group = Form::heads / Form::kv_heads;
constexpr u32 warps = block_threads / 32, chunks = head_size / 8;  // Of 16 bytes, in a head.
constexpr u32 team = chunks > 16 ? 32 : chunks > 8 ? 16 : 8;       // The lanes that take a head.
constexpr u32 all_lanes = 0xffffffff;
constexpr float lowest = -0x1.fffffep127f;  // Not infinite, so a part may have no visible key.

template <bool IsBf16> struct Half { using type = f16; };
template <> struct Half<true> { using type = bf16; };
using T = Half<Form::is_bf16>::type;
using Chunk = Pack<T, 8>;

struct Tokens {
  const T *query, *key, *value, *query_norm, *key_norm, *cosines, *sines;

  // The heads of Q, K and V are numbered through, as they lie when they are packed.
  INLINE const T* at(u64 token, u32 head) const {
    constexpr u32 heads = Form::heads, kv_heads = Form::kv_heads;
    if (Form::is_packed) return query + (token * (heads + 2 * kv_heads) + head) * head_size;
    if (head < heads) return query + (token * heads + head) * head_size;
    return (head < heads + kv_heads ? key : value) +
           (token * kv_heads + (head - heads) % kv_heads) * head_size;
  }
};

struct Divisor {
  u32 value, multiplier, shift;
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

// ---- The new tokens ----

// A lane's chunk of a head, after the norm and the rotation. The whole warp must call.
template <u32 Rotary>
INLINE Chunk prepared(const Tokens& tokens, u64 token, u32 head, u32 position) {
  const u32 lane = threadIdx.x % team, at = min(lane, chunks - 1) * 8;
  const bool is_value = head >= Form::heads + Form::kv_heads, turns = !is_value && at < Rotary;
  const bool is_low = at < Rotary / 2, has_partner = Rotary && !Form::is_interleaved;
  const u32 partner = !turns ? at : is_low ? at + Rotary / 2 : at - Rotary / 2;

  const Chunk given = get<8>(tokens.at(token, head) + at);
  Pack<T, Form::is_interleaved ? 4 : 8> cosines, sines;
  if constexpr (Rotary != 0) {
    const u32 angle = !turns ? 0 : Form::is_interleaved ? at / 2 : min(at, partner);
    const u64 place = u64(position) * (Rotary / 2) + angle;
    cosines = get<sizeof cosines / 2>(tokens.cosines + place);
    sines = get<sizeof sines / 2>(tokens.sines + place);
  }
  float x[8];
#pragma unroll
  for (int n = 0; n < 8; ++n) x[n] = float(given.at[n]);

  if constexpr (Form::has_norms) {
    const bool is_query = head < Form::heads;
    const Chunk weights = get<8>((is_query ? tokens.query_norm : tokens.key_norm) + at);
    float squares = 0;
#pragma unroll
    for (int n = 0; n < 8; ++n) squares = fmaf(x[n], x[n], squares);
    squares = across_row<team, 0>(lane < chunks ? squares : 0, add<float>);
    const float epsilon = is_query ? Form::query_epsilon : Form::key_epsilon;
    const float factor = rsqrtf(fmaf(squares, 1.f / head_size, epsilon));
#pragma unroll
    for (int n = 0; n < 8; ++n) x[n] = x[n] * factor * float(weights.at[n]);
  }
  Chunk result;
#pragma unroll
  for (int n = 0; n < 8; ++n) {
    float y = x[n];
    if constexpr (Rotary != 0) {
      const float other = has_partner ? __shfl_sync(all_lanes, y, partner / 8, team) : x[n ^ 1];
      const int angle = has_partner ? n : n / 2;
      const float added = (has_partner ? is_low : n % 2 == 0) ? -other : other;
      if (turns) y = fmaf(y, float(cosines.at[angle]), added * float(sines.at[angle]));
    }
    result.at[n] = is_value ? given.at[n] : T(y);
  }
  return result;
}

// Packs Q, K and V with the norms applied, for an operator that has none.
INLINE void normalise(const Tokens& tokens, T* packed, u64 count) {
  constexpr u32 heads = Form::heads + 2 * Form::kv_heads;
  const u64 own = u64(blockIdx.x) * (block_threads / team) + threadIdx.x / team;
  const u64 number = min(own, count * heads - 1);
  const Chunk chunk = prepared<0>(tokens, number / heads, number % heads, 0);
  const u32 lane = threadIdx.x % team;
  if (own == number && lane < chunks) store(packed + number * head_size + lane * 8, chunk);
}

// ---- The cache ----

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
  INLINE u32 start_of(u32 part) const { return end - min(min(part + 1, parts) * length, end - first); }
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
    u64 from = __cvta_generic_to_global(past + (u64(top + span.shift) * head_size + threadIdx.x * 8));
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
    for (u32 n = span.end * chunks + start; n < rows * chunks; n += step) store(present + n * 8, Chunk{});
  }
};

// ---- Joining the parts ----

// What a block leaves for the last one. The sums are not yet divided by their totals.
struct alignas(64) Share {
  float sums[Form::rows][head_size];
  float2 scales[16];  // The highest score, and the total of the weights.
  Chunk held[2][Form::evicts ? chunks : 2];
};
static_assert(sizeof(Share) == Form::share_bytes);

// The counter wraps around to 0 by itself. The barriers extend its ordering to the whole block.
INLINE bool is_last_to_finish(u32* counter, u32 parts) {
  __syncthreads();
  u32 earlier = 0;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier) : "l"(__cvta_generic_to_global(counter)), "r"(parts - 1) : "memory");
  }
  return __syncthreads_or(earlier == parts - 1);
}

// A warp takes 32 columns of a row, and each of its quarters every fourth part.
template <typename Place>
INLINE void join(const Share* shares, u32 parts, u32 rows, Place place_of) {
  constexpr u32 strips = (head_size + 31) / 32, batch = Form::join_batch;
  const u32 lane = threadIdx.x % 32;
#pragma unroll 1
  for (u32 item = threadIdx.x / 32; item < rows * strips; item += warps) {
    const u32 row = item / strips, own = item % strips * 32 + lane % 8 * 4;
    const u32 column = min(own, head_size - 4);
    float highest = lowest, sums[5] = {};  // The last is the total.
    const auto raise = [&](float higher) LAMBDA {
      const float decay = __expf(highest - higher);
      for (float& sum : sums) sum *= decay;
      highest = higher;
    };
#pragma unroll 1
    for (u32 start = 0; start < parts; start += 4 * batch) {
      float2 scales[batch];
      float4 values[batch];
      float higher = highest;
      const Share* first = shares + (start + lane / 8);
      const i32 left = parts - (start + lane / 8);
#pragma unroll
      for (i32 n = 0; n < i32(batch); ++n) {
        scales[n] = {lowest, 0};
        values[n] = {};
        if (4 * n < left) {
          scales[n] = __ldcg(&first[4 * n].scales[row]);
          values[n] = __ldcg(reinterpret_cast<const float4*>(&first[4 * n].sums[row][column]));
        }
      }
      for (const float2& scale : scales) higher = fmaxf(higher, scale.x);
      raise(higher);
#pragma unroll
      for (u32 n = 0; n < batch; ++n) {
        const float weight = __expf(scales[n].x - highest);
        const float terms[] = {values[n].x, values[n].y, values[n].z, values[n].w, scales[n].y};
#pragma unroll
        for (u32 k = 0; k < 5; ++k) sums[k] = fmaf(weight, terms[k], sums[k]);
      }
    }
    const float of_half = fmaxf(highest, __shfl_xor_sync(all_lanes, highest, 8));
    raise(fmaxf(of_half, __shfl_xor_sync(all_lanes, of_half, 16)));
    for (float& sum : sums) {
      sum += __shfl_xor_sync(all_lanes, sum, 8);
      sum += __shfl_xor_sync(all_lanes, sum, 16);
    }
    Pack<T, 4> result;
#pragma unroll
    for (u32 k = 0; k < 4; ++k) result.at[k] = T(__fdividef(sums[k], sums[4]));
    if (lane < 8 && own == column) store(place_of(row) + column, result);
  }
}

// ---- One tile ----

struct Stage {
  alignas(128) T keys[Form::tile * Lines<head_size>::pitch];
  T values[Form::tile * Lines<head_size>::pitch];
  T queries[Form::rows * Lines<head_size>::pitch];
  T weights[Form::rows * Lines<Form::tile>::pitch];
  float scores[Form::rows][Form::tile + 8];
  float highest[Form::rows], decays[Form::rows];
};
static_assert(sizeof(Stage) <= Form::shared_bytes);

// A warp takes 16 keys at a time. Two sums halve the chain of dependent products.
INLINE void score(Stage& stage, u32 rows, u32 count) {
  const u32 row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const Lines<head_size> queries{stage.queries, rows - 1}, keys{stage.keys, count - 1};
#pragma unroll 1
  for (u32 key = threadIdx.x / 32 * 16; key < count; key += warps * 16) {
    float sums[2][2][4] = {};
#pragma unroll
    for (u32 k = 0; k < head_size; k += 16) {
      auto& [upper, lower] = sums[k / 16 % 2];
      mma<T>(upper, lower, load_fragment(queries, 0, k), load_fragment(keys, key, k));
    }
#pragma unroll
    for (u32 n = 0; n < Form::rows / 4; ++n) {
      const float *a = sums[0][n / 2] + n % 2 * 2, *b = sums[1][n / 2] + n % 2 * 2;
      if (const u32 own = row + n / 2 * 8; own < rows) {
        put(&stage.scores[own][key + n % 2 * 8 + column], Pack<float, 2>{a[0] + b[0], a[1] + b[1]});
      }
    }
  }
}

// A warp turns a row's scores into weights. The keys in [from, to) of the tile are visible.
INLINE void weigh(Stage& stage, u32 row, i32 from, i32 to, float& highest) {
  constexpr u32 each = (Form::tile + 31) / 32;
  const u32 lane = threadIdx.x % 32;
  float scores[each], higher = highest;
#pragma unroll
  for (u32 n = 0; n < each; ++n) {
    const i32 key = n * 32 + lane;
    scores[n] = -__int_as_float(0x7f800000);
    if (from <= key && key < to) {
      scores[n] = stage.scores[row][key] * Form::scale;
      if constexpr (Form::softcap != 0) scores[n] = Form::softcap * tanhf(scores[n] * (1 / Form::softcap));
    }
    higher = fmaxf(higher, scores[n]);
  }
  higher = across_row<32, 0>(higher, [](float a, float b) LAMBDA { return fmaxf(a, b); });
#pragma unroll
  for (u32 n = 0; n < each; ++n) {
    const u32 key = n * 32 + lane;
    if (key < Form::tile) *Lines<Form::tile>{stage.weights}.at(row, key) = T(__expf(scores[n] - higher));
  }
  if (lane == 0) stage.highest[row] = higher, stage.decays[row] = __expf(highest - higher);
  highest = higher;
}

// A warp has strips of 16 columns. The totals come from a product with ones, so they are those of
// the rounded weights, and lie with the threads that need them.
struct Sums {
  static constexpr u32 strips = (head_size / 16 + warps - 1) / warps;
  float values[strips][2][4] = {}, totals[2][4] = {};

  static INLINE u32 column_of(u32 strip) { return (strip * warps + threadIdx.x / 32) * 16; }

  INLINE void add(Stage& stage, u32 rows, u32 count) {
    if (column_of(0) >= head_size) return;
#pragma unroll
    for (u32 half = 0; half < Form::rows / 8; ++half) {
      const float decay = stage.decays[min(half * 8 + threadIdx.x % 32 / 4, rows - 1)];
      totals[half][0] *= decay;
      for (auto& strip : values) {
        for (float& sum : strip[half]) sum *= decay;
      }
    }
    constexpr u32 ones = Form::is_bf16 ? 0x3f803f80 : 0x3c003c00;
    const auto step = [&](u32 key) LAMBDA {
      const Fragment weights = load_fragment(Lines<Form::tile>{stage.weights, rows - 1}, 0, key);
      mma<T>(totals[0], totals[1], weights, {ones, ones, ones, ones});
#pragma unroll
      for (u32 strip = 0; strip < strips; ++strip) {
        const u32 column = min(column_of(strip), head_size - 16);
        const Fragment given = load_fragment(Lines<head_size, false>{stage.values}, column, key);
        mma<T>(values[strip][0], values[strip][1], weights, given);
      }
    };
#pragma unroll 2
    for (u32 key = 0; key < count; key += 16) step(key);
  }

  // With each row and column, two neighbouring sums and their total.
  template <typename Visit>
  INLINE void each_pair(u32 rows, Visit visit) const {
#pragma unroll
    for (u32 n = 0; n < strips * Form::rows / 4; ++n) {
      const u32 strip = n / (Form::rows / 4), half = n / 2 % (Form::rows / 8);
      const u32 row = half * 8 + threadIdx.x % 32 / 4;
      const u32 column = column_of(strip) + n % 2 * 8 + threadIdx.x % 4 * 2;
      const float* pair = values[strip][half] + n % 2 * 2;
      if (row < rows && column < head_size) visit(row, column, pair[0], pair[1], totals[half][0]);
    }
  }
};

// ---- The kernel ----

INLINE void attend(const Operands& given) {
  __shared__ Stage stage;
  const u32 part = divide(blockIdx.x, given.units.multiplier, given.units.shift);
  const u32 unit = blockIdx.x - part * given.units.value, kv_head = unit % Form::kv_heads;
  const u32 sequence = divide(unit / Form::kv_heads, given.row_tiles.multiplier, given.row_tiles.shift);
  const u32 first_row = (unit / Form::kv_heads - sequence * given.row_tiles.value) * Form::rows;
  const u32 rows = min(Form::rows, given.queries * group - first_row);
  const u64 first_token = u64(sequence) * given.queries;
  const auto query_of = [&](u32 row) LAMBDA { return (first_row + row) / group; };
  const auto head_of = [&](u32 row) LAMBDA { return kv_head * group + (first_row + row) % group; };
  const auto place_of = [&](u32 row) LAMBDA {
    return given.result + ((first_token + query_of(row)) * Form::heads + head_of(row)) * head_size;
  };

  const Span span(given, sequence);
  const bool writes = first_row == 0;  // Units that share a cache leave it to the first.
  const auto cache_of = [&](const T* past, T* present, T* tile) LAMBDA {
    const u64 before = (u64(sequence) * Form::kv_heads + kv_head) * head_size;
    const bool is_rewritten = writes && (past != present || span.shift);
    return Cache{past + before * given.past_rows, present + before * given.present_rows, {tile}, is_rewritten};
  };
  Cache keys = cache_of(given.past_key, given.present_key, stage.keys);
  Cache values = cache_of(given.past_value, given.present_value, stage.values);
  const u32 start = span.start_of(part), end = span.start_of(part - 1);
  u32 count = min(end - start, Form::tile), top = end - count;
  keys.fetch(span, top, count);
  values.fetch(span, top, count);
  keys.fill_around(span, given.present_rows, part, given.most_parts);
  values.fill_around(span, given.present_rows, part, given.most_parts);
  if (part >= span.parts) return;

  // While those are on their way: the rows of Q, then in the first part each new key and its value.
  const u32 jobs = rows + (part == 0 ? 2 * given.queries : 0), at = threadIdx.x % team * 8;
#pragma unroll 1
  for (u32 own = threadIdx.x / team; own - threadIdx.x % 32 / team < jobs; own += block_threads / team) {
    const u32 job = min(own, jobs - 1), is_query = job < rows, is_value = (job - rows) % 2;
    const u32 query = is_query ? query_of(job) : (job - rows) / 2;
    const u32 head = is_query ? head_of(job) : Form::heads + is_value * Form::kv_heads + kv_head;
    const u32 position = min(span.position + query, given.table_rows - 1), key = span.old + query;
    const Chunk chunk = prepared<Form::rotary>(given.tokens, first_token + query, head, position);
    if (own != job || at >= head_size) continue;
    const Lines<head_size> home{is_query ? stage.queries : is_value ? stage.values : stage.keys};
    put(home.at(is_query ? job : key - top, at), chunk);
    if (!is_query && writes && !(is_value ? values.is_rewritten : keys.is_rewritten)) {
      store((is_value ? values.present : keys.present) + u64(key) * head_size + at, chunk);
    }
  }

  // The next keys are fetched while the values are summed, and the next values during the scores.
  Sums sums;
  float highest[2] = {lowest, lowest};
  while (count) {
    const u32 next = min(top - start, Form::tile);
    values.pad(count);
    await_copies<1>();
    score(stage, rows, count);
    keys.rewrite(span, top, count, top + count != end);
    __syncthreads();
    next ? keys.fetch(span, top - next, next) : commit_copies();
#pragma unroll
    for (u32 n = 0; n < Form::rows / warps; ++n) {
      if (const u32 row = n * warps + threadIdx.x / 32; row < rows) {
        const i32 after = span.old + query_of(row) + 1 - top;
        const i32 from = Form::window ? after - i32(Form::window) : 0;
        weigh(stage, row, from, min(after, i32(count)), highest[n]);
      }
    }
    await_copies<1>();
    sums.add(stage, rows, count);
    values.rewrite(span, top, count, top + count != end);
    if (next) {
      __syncthreads();
      values.fetch(span, top - next, next);
    }
    top -= count = next;
  }

  const bool holds = span.shift && threadIdx.x < chunks;
  if (span.parts == 1) {
    sums.each_pair(rows, [&](u32 row, u32 column, float a, float b, float total) LAMBDA {
      store(place_of(row) + column, Pack<T, 2>{T(__fdividef(a, total)), T(__fdividef(b, total))});
    });
    if (holds) store(keys.present + at, keys.held), store(values.present + at, values.held);
    return;
  }
  Share* shares = reinterpret_cast<Share*>(given.shares) + unit * given.most_parts;
  Share& own = shares[part];
  sums.each_pair(rows, [&](u32 row, u32 column, float a, float b, float total) LAMBDA {
    store(&own.sums[row][column], Pack<float, 2>{a, b});
    if (column == 0) own.scales[row] = {stage.highest[row], total};
  });
  if (holds) store(own.held[0][threadIdx.x].at, keys.held), store(own.held[1][threadIdx.x].at, values.held);
  if (!is_last_to_finish(given.counters + unit, span.parts)) return;
  join(shares, span.parts, rows, place_of);
  if (span.shift) {
#pragma unroll 4
    for (u32 n = threadIdx.x; n < span.parts * 2 * chunks; n += block_threads) {
      const u32 other = n / (2 * chunks), is_value = n / chunks % 2;
      T* row = (is_value ? values.present : keys.present) + u64(span.start_of(other)) * head_size;
      const auto* held = reinterpret_cast<const uint4*>(&shares[other].held[is_value][n % chunks]);
      __stwb(reinterpret_cast<uint4*>(row) + n % chunks, __ldcg(held));
    }
  }
}
