// GroupQueryAttention's new tokens: where their heads lie, their norms and their rotation.
// grouped.py defines `Form`.

constexpr u32 head_size = Form::head_size, group = Form::heads / Form::kv_heads;
constexpr u32 warps = block_threads / 32, chunks = head_size / 8;  // Of 16 bytes, in a head.
constexpr u32 team = chunks > 16 ? 32 : chunks > 8 ? 16 : 8;       // The lanes that take a head.
constexpr u32 teams = block_threads / team, all_lanes = 0xffffffff;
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
  const u64 own = u64(blockIdx.x) * teams + threadIdx.x / team;
  const u64 number = min(own, count * heads - 1);
  const Chunk chunk = prepared<0>(tokens, number / heads, number % heads, 0);
  const u32 lane = threadIdx.x % team;
  if (own == number && lane < chunks) store(packed + number * head_size + lane * 8, chunk);
}
