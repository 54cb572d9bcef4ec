// GroupQueryAttention for few queries, in one launch.
//
// A unit is one head of K and V in one sequence, with up to `Form::rows` of the queries' heads that
// share it. Its keys are cut into parts, one for each block, and the last block to finish joins
// them. Parts and tiles count back from the newest key, so all new keys are in the first tile.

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
      if constexpr (Form::softcap != 0) {
        scores[n] = Form::softcap * tanhf(scores[n] * (1 / Form::softcap));
      }
    }
    higher = fmaxf(higher, scores[n]);
  }
  higher = across_row<32, 0>(higher, [](float a, float b) LAMBDA { return fmaxf(a, b); });
#pragma unroll
  for (u32 n = 0; n < each; ++n) {
    const u32 key = n * 32 + lane;
    const T weight(__expf(scores[n] - higher));
    if (key < Form::tile) *Lines<Form::tile>{stage.weights}.at(row, key) = weight;
  }
  if (lane == 0) {
    stage.highest[row] = higher;
    stage.decays[row] = __expf(highest - higher);
  }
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
#pragma unroll 2
    for (u32 key = 0; key < count; key += 16) {
      const Fragment weights = load_fragment(Lines<Form::tile>{stage.weights, rows - 1}, 0, key);
      mma<T>(totals[0], totals[1], weights, {ones, ones, ones, ones});
#pragma unroll
      for (u32 strip = 0; strip < strips; ++strip) {
        const u32 column = min(column_of(strip), head_size - 16);
        const Fragment given = load_fragment(Lines<head_size, false>{stage.values}, column, key);
        mma<T>(values[strip][0], values[strip][1], weights, given);
      }
    }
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

// ---- Joining the parts ----

// What a block leaves for the last one. The sums are not yet divided by their totals.
struct alignas(64) Share {
  float sums[Form::rows][head_size];
  float2 scales[16];  // The highest score, and the total of the weights.
  Chunk held[2][Form::evicts ? chunks : 2];
};
static_assert(sizeof(Share) == Form::share_bytes);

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

// ---- The kernel ----

INLINE void attend(const Operands& given) {
  __shared__ Stage stage;
  const u32 part = given.units.into(blockIdx.x);
  const u32 unit = blockIdx.x - part * given.units.value, kv_head = unit % Form::kv_heads;
  const u32 sequence = given.row_tiles.into(unit / Form::kv_heads);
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
    past += before * given.past_rows;
    return Cache{past, present + before * given.present_rows, {tile}, is_rewritten};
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
  for (u32 of_warp = threadIdx.x / 32 * (32 / team); of_warp < jobs; of_warp += teams) {
    const u32 own = of_warp + threadIdx.x % 32 / team;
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
    count = next;
    top -= next;
  }

  const bool holds = span.shift && threadIdx.x < chunks;
  if (span.parts == 1) {
    sums.each_pair(rows, [&](u32 row, u32 column, float a, float b, float total) LAMBDA {
      store(place_of(row) + column, Pack<T, 2>{T(__fdividef(a, total)), T(__fdividef(b, total))});
    });
    if (holds) {
      store(keys.present + at, keys.held);
      store(values.present + at, values.held);
    }
    return;
  }
  Share* shares = reinterpret_cast<Share*>(given.shares) + unit * given.most_parts;
  Share& own = shares[part];
  sums.each_pair(rows, [&](u32 row, u32 column, float a, float b, float total) LAMBDA {
    store(&own.sums[row][column], Pack<float, 2>{a, b});
    if (column == 0) own.scales[row] = {stage.highest[row], total};
  });
  if (holds) {
    store(own.held[0][threadIdx.x].at, keys.held);
    store(own.held[1][threadIdx.x].at, values.held);
  }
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
