// Attention for a tile of rows. A warp takes 16 or 32 of them. If that leaves warps over, they split
// each tile of keys into slices, which meet at the end.
//
// `ahead(row, key, y)` loads what `score(row, key, x, y)` needs from memory, such as a mask. It runs
// before the products. Both take `ScoreWidth` keys at once, and each key has `Sides` numbers in `y`.

template <typename T, int Rows, int Keys, int Stacks, int Size, int ValueSize, bool KeysAlongDepth,
          int Strip, int ScoreWidth, int Sides, int Stages, bool IsOneStep>
struct AttentionForm {
  using Q = Padded<T, Rows, Size, true>;
  using K = Padded<T, Keys, Size, KeysAlongDepth>;
  using V = Padded<T, ValueSize, Keys, false>;
  static constexpr int rows = Rows, keys = Keys, size = Size, value_size = ValueSize, strip = Strip;
  static constexpr int teams = Rows / (16 * Stacks), slices = block_threads / 32 / teams;
  static constexpr int own_rows = 2 * Stacks, own_keys = Keys / slices / 4;  // Of a thread.
  static constexpr int score_width = ScoreWidth, sides = Sides, stages = Stages;
  static constexpr bool is_one_step = IsOneStep;
  // The arena starts with each slice's peaks and totals. The results reuse what comes after them.
  static constexpr int head_bytes = slices * Rows * sizeof(float2), stage_bytes = K::bytes + V::bytes;

  // Keys may lie in any order. In this one a thread has four in a row, and loads their mask at once.
  static INLINE u32 key_of(u32 line) {
    return ScoreWidth == 4 ? (line & ~14) + (line & 6) * 2 + (line & 8) / 4 : line;
  }
  static INLINE u32 own_key(int n) {
    const u32 t = threadIdx.x % 4;
    return ScoreWidth == 4 ? n / 4 * 16 + t * 4 + n % 4 : n / 2 * 8 + t * 2 + n % 2;
  }
};

// Tiles of keys, of which there are `total`. After the last comes the first again.
struct Tiles {
  Index first, count, total;

  INLINE Index at(Index n) const { return first + n < total ? first + n : first + n - total; }
  INLINE Tiles others() const { return {at(count), total - count, total}; }
};

// What a block does about the keys outside its tiles. Here there are none.
struct NoOtherKeys {
  static constexpr bool are_hidden = false, are_elsewhere = false;
};

// Joins the peaks and totals of several stretches of a row's keys.
template <int Count>
INLINE float2 joined_scales(const float2 (&each)[Count], float rate) {
  float2 whole{each[0].x, 0};
#pragma unroll
  for (const float2& one : each) whole.x = fmaxf(whole.x, one.x);
#pragma unroll
  for (const float2& one : each) whole.y = fmaf(one.y, weight(one.x, whole.x, rate), whole.y);
  return whole;
}

// A thread's share of the online softmax.
template <int Rows, int Columns>
struct RunningSums {
  // A peak stays until a score has 2^5 times its weight, so few steps have to rescale the sums.
  static constexpr float slack = 5;
  // Up to here, rounding `peak * rate` costs no more than the scores' own rounding does.
  static constexpr float largest_folded = 64;

  float sums[Rows][Columns] = {}, totals[Rows] = {}, peaks[Rows];

  INLINE RunningSums() {
#pragma unroll
    for (float& peak : peaks) peak = minus_infinity();
  }

  // Turns scores into weights. In the usual step, that takes one FFMA and one MUFU for each.
  template <bool IsOnlyStep, int N>
  INLINE void weigh(float (&s)[Rows][N], float rate, bool zeroes) {
    const auto is_folded = [&](int r) LAMBDA { return fabsf(peaks[r] * rate) <= largest_folded; };
    float highest[Rows];
    bool is_unusual = false;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      highest[r] = peaks[r];
#pragma unroll
      for (const float x : s[r]) highest[r] = fmaxf(highest[r], x);
      is_unusual |= highest[r] > peaks[r] + slack / rate || !is_folded(r);
    }
    if (IsOnlyStep || __any_sync(0xffffffff, is_unusual)) {
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        const float peak = across_row<4, 0>(highest[r], [](float a, float b) LAMBDA { return fmaxf(a, b); });
        const float decay = IsOnlyStep ? 1 : weight(peaks[r], peak, rate);
        peaks[r] = peak, totals[r] *= decay;
#pragma unroll
        for (float& sum : sums[r]) sum *= guarded(decay, zeroes);
        const float taken = is_folded(r) || peak == minus_infinity() ? 0 : peak;
#pragma unroll
        for (float& x : s[r]) x -= taken;
      }
    }
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const float offset = is_folded(r) ? -peaks[r] * rate : 0;
#pragma unroll
      for (float& x : s[r]) totals[r] += x = power_of_two(fmaf(x, rate, offset)), x = guarded(x, zeroes);
    }
  }
};

// With two stages, one tile arrives while another is used. Without `is_roomy`, the arena has room
// for one, and that takes the place of Q once Q is in registers.
template <typename Form, typename Core, int Height, int Width, typename Others, typename LoadQ,
          typename LoadK, typename LoadV, typename Ahead, typename Score, typename Finish>
INLINE void attend_tile(char* arena, bool is_roomy, Tiles tiles, Others others, float rate,
                        Index top, Index key_count, bool zeroes, const LoadQ& load_q,
                        const LoadK& load_k, const LoadV& load_v, const Ahead& ahead,
                        const Score& score, const Finish& finish) {
  using Q = typename Form::Q;
  using K = typename Form::K;
  using V = typename Form::V;
  constexpr int rows = Form::own_rows, held = Form::own_keys, wide = Form::score_width;
  const u32 warp = threadIdx.x / 32, slice = Form::slices == 1 ? 0 : warp / Form::teams;
  const u32 warp_top = warp % Form::teams * 8 * rows, warp_first = slice * 4 * held;
  const u32 row = warp_top + threadIdx.x % 32 / 4;
  auto* const scales = reinterpret_cast<float2(*)[Form::rows]>(arena);
  const Q queries{arena + Form::head_bytes};
  const bool is_doubled = is_roomy && Form::stages == 2, is_overlaid = !is_roomy && Core::holds_queries;
  char* const stages = queries.start + (is_overlaid ? 0 : Q::bytes);

  Core core;
  RunningSums<rows, Form::value_size / 4> running;
  Filling<K, LoadK> to_keys;
  Filling<V, LoadV> to_values;
  float sides[rows * held / wide][Form::sides ? wide * Form::sides : 1];

  const auto first_key = [&](Index step) LAMBDA -> Index {
    const Index n = min(step, tiles.count - 1);
    return Form::is_one_step ? 0 : (Others::are_hidden ? tiles.at(n) : tiles.first + n) * Form::keys;
  };
  const auto keys_of = [&](Index step) LAMBDA {
    return [&, first = first_key(step)](u32 line, u32 k) LAMBDA {
      return load_k(first + Form::key_of(line), k);
    };
  };
  const auto values_of = [&](Index step) LAMBDA {
    return [&, first = first_key(step)](u32 column, u32 line) LAMBDA {
      return load_v(column, first + Form::key_of(Core::score_of_value(line)));
    };
  };
  const auto begin = [&](Index step) LAMBDA {
    to_keys.begin(keys_of(step));
    to_values.begin(values_of(step));
  };
  const auto end = [&](char* stage) LAMBDA {
    to_keys.end(K{stage});
    to_values.end(V{stage + K::bytes});
  };
  const auto copy = [&](Index step, char* stage) LAMBDA {
    if (step < tiles.count) {
      to_keys.copy(K{stage}, keys_of(step));
      to_values.copy(V{stage + K::bytes}, values_of(step));
    }
    commit_copies();
  };
  const auto own_key = [&](Index step, int n) LAMBDA {
    return first_key(step) + warp_first + Form::own_key(n);
  };
  const auto look_ahead = [&](Index step) LAMBDA {
#pragma unroll
    for (int n = 0; n < rows * held; n += wide) {
      ahead(top + row + n / held * 8, own_key(step, n % held), sides[n / wide]);
    }
  };

  const auto walk = [&]() LAMBDA {
    Filling<Q, LoadQ> to_queries;
    const auto own_queries = [&](u32 line, u32 k) LAMBDA { return load_q(top + line, k); };
    to_queries.copy(queries, own_queries);
    if (is_overlaid) {
      to_queries.begin(own_queries), to_queries.end(queries);
      commit_copies();
      await_copies<0>();
      core.take(queries, warp_top);
      __syncthreads();
    }
    copy(0, stages);
    if (is_doubled) copy(1, stages + Form::stage_bytes);
    if constexpr (Form::is_one_step) look_ahead(0);
    if (is_overlaid) {
      begin(0), end(stages);
    } else {
      to_queries.begin(own_queries), begin(0);
      to_queries.end(queries), end(stages);
      if (is_doubled) begin(1), end(stages + Form::stage_bytes);
    }
    if (is_doubled) await_own_copies<1>();
    else await_own_copies<0>();
    __syncthreads();
    if (!is_overlaid) core.take(queries, warp_top);
#pragma unroll 1
    for (Index step = 0; step < (Form::is_one_step ? 1 : tiles.count); ++step) {
      char* const stage = stages + (is_doubled ? u32(step) % 2 * Form::stage_bytes : 0);
      float s[rows][held] = {};
      if constexpr (!Form::is_one_step) look_ahead(step);
      core.scores(s, queries, warp_top, K{stage}, warp_first);
#pragma unroll
      for (int n = 0; n < rows * held; n += wide) {
        score(top + row + n / held * 8, own_key(step, n % held), s[n / held] + n % held, sides[n / wide]);
      }
      if (const Index left = key_count - first_key(step); left < Form::keys) {
#pragma unroll
        for (int n = 0; n < rows * held; ++n) {
          if (warp_first + Form::own_key(n % held) >= u32(left)) s[n / held][n % held] = minus_infinity();
        }
      }
      running.template weigh<Form::is_one_step>(s, rate, zeroes);
      if constexpr (!Form::is_one_step) begin(step + 1 + is_doubled);
      core.accumulate(running.sums, s, V{stage + K::bytes}, warp_first);
      if constexpr (!Form::is_one_step) {
        await_copies<0>();
        end(stage);
        copy(step + 1 + is_doubled, stage);
        if (!is_doubled) await_copies<0>();
      }
    }
  };

  const auto scale_of = [&](u32 line) LAMBDA {
    float2 each[Form::slices];
#pragma unroll
    for (int n = 0; n < Form::slices; ++n) each[n] = scales[n][line];
    return joined_scales(each, rate);
  };
#pragma unroll 1
  for (bool has_others = Others::are_hidden && tiles.count < tiles.total;; has_others = false) {
    if (tiles.count) walk();
#pragma unroll
    for (int r = 0; r < rows; ++r) {
      const float total = across_row<4, 0>(running.totals[r], [](float a, float b) LAMBDA { return a + b; });
      if (threadIdx.x % 4 == 0) scales[slice][row + 8 * r] = {running.peaks[r], total};
    }
    __syncthreads();
    if (!has_others) break;
    if constexpr (Others::are_hidden) {
      if (!others.might_count(scale_of(threadIdx.x / (block_threads / Form::rows)).x, rate)) break;
      tiles = tiles.others();
    }
  }

#pragma unroll
  for (int r = 0; r < rows; ++r) {
    const float2 whole = scale_of(row + 8 * r);
    const float share = weight(running.peaks[r], whole.x, rate), factor = __fdividef(share, whole.y);
    if constexpr (Others::are_elsewhere) {
      if (slice == 0 && threadIdx.x % 4 == 0) others.keep_scale(row + 8 * r, whole);
    }
#pragma unroll
    for (float& sum : running.sums[r]) {
      if constexpr (Others::are_elsewhere) sum *= guarded(share, zeroes);
      else sum = normalised(sum, factor, whole.y, zeroes || !key_count);
    }
  }
  const Panel<float, Form::slices * Form::rows, Form::strip, true, 1, Core::step> results{queries.start};
#pragma unroll 1
  for (u32 left = 0; left < Form::value_size; left += Form::strip) {
    if (left) __syncthreads();
#pragma unroll
    for (int n = 0; n < Form::value_size / 4 * rows; n += Core::piece) {
      const int r = n / (Form::value_size / 4), at = n % (Form::value_size / 4);
      if (4 * at / Form::strip * Form::strip != left) continue;
      Pack<float, Core::piece> piece;
      memcpy(&piece, running.sums[r] + at, sizeof piece);
      const u32 column = Core::column(at / Core::piece) % Form::strip;
      put(results.at(slice * Form::rows + row + 8 * r, column), piece);
    }
    __syncthreads();
    if constexpr (Others::are_elsewhere) {
      drain<Form::rows, Form::slices, 1, 4>(results, 0, left, [&](u32 y, u32 x, float* sums) LAMBDA {
        others.keep_sums(y, x, sums);
      });
    } else {
      drain<Form::rows, Form::slices, Height, Width>(results, top, left, finish);
    }
  }
  if constexpr (Others::are_elsewhere) {
    others.template join<Height, Width>(top, rate, zeroes, zeroes || !key_count, finish);
  }
}

// The other keys are with the other blocks of these rows, and the last to finish joins all `Parts`
// in their order. The blocks of a tile of rows follow one another.
template <typename Form, int Parts>
struct KeysElsewhere {
  static constexpr bool are_hidden = false, are_elsewhere = true;

  struct Share {  // The sums are not yet divided by their totals.
    float sums[Form::rows][Form::value_size];
    float2 scales[Form::rows];
  };

  float* scratch;
  u32* counters;

  INLINE Share& own() const { return reinterpret_cast<Share*>(scratch)[blockIdx.x]; }
  INLINE void keep_scale(u32 row, float2 scale) const { own().scales[row] = scale; }
  INLINE void keep_sums(u32 row, u32 column, const float* sums) const {
    if (column >= Form::value_size) return;
    store(&own().sums[row][column], Pack<float, 4>{sums[0], sums[1], sums[2], sums[3]});
  }

  template <int Height, int Width, typename Finish>
  INLINE void join(Index top, float rate, bool zeroes, bool zeroes_rows, const Finish& finish) const {
    constexpr int across = Form::value_size / Width, patches = Form::rows / Height * across;
    // The patches whose loads a thread has in flight together.
    constexpr int batch = Parts * Height > 8 || patches <= block_threads ? 1 : Parts * Height > 4 ? 2 : 4;
    using Bits = typename Word<4 * Width>::type;
    if (!is_last_to_finish(counters + blockIdx.x / Parts, Parts)) return;
    const Share* shares = &own() - blockIdx.x % Parts;
#pragma unroll 1
    for (u32 start = threadIdx.x; start < patches; start += batch * block_threads) {
      float results[batch][Height * Width] = {};
#pragma unroll
      for (int n = 0; n < batch * Height; ++n) {
        const u32 patch = min(start + n / Height * block_threads, patches - 1);
        const u32 row = patch / across * Height + n % Height, column = patch % across * Width;
        float2 scales[Parts];
        Bits words[Parts];
#pragma unroll
        for (int part = 0; part < Parts; ++part) {
          scales[part] = __ldcg(&shares[part].scales[row]);
          words[part] = __ldcg(reinterpret_cast<const Bits*>(&shares[part].sums[row][column]));
        }
        const float2 whole = joined_scales(scales, rate);
        float* sums = results[n / Height] + n % Height * Width;
#pragma unroll
        for (int part = 0; part < Parts; ++part) {
          const float share = guarded(weight(scales[part].x, whole.x, rate), zeroes);
          float given[Width];
          memcpy(given, words + part, sizeof given);
#pragma unroll
          for (int e = 0; e < Width; ++e) sums[e] = fmaf(given[e], share, sums[e]);
        }
#pragma unroll
        for (int e = 0; e < Width; ++e) {
          sums[e] = normalised(sums[e], __fdividef(1, whole.y), whole.y, zeroes_rows);
        }
      }
#pragma unroll
      for (int n = 0; n < batch; ++n) {
        const u32 patch = start + n * block_threads;
        if (patch < patches) finish(top + patch / across * Height, patch % across * Width, results[n]);
      }
    }
  }
};
