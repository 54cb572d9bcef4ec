// Tensor cores, from sm_80 on. With g = lane / 4 and t = lane % 4, a thread's sums of a 16 x 8
// result are those in rows g and g + 8 and columns 2t and 2t + 1. `float` here means TF32.

template <typename A, typename B> constexpr bool is_same = false;
template <typename A> constexpr bool is_same<A, A> = true;

// 16 outer indices by 32 bytes of depth. Register n has the outer half n % 2 and the depth half
// n / 2. That is one left operand of an mma, or two right ones.
struct Fragment {
  u32 at[4];
};

// The offset from which this thread reads its share of the fragment at (outer, k).
//
// An mma takes its operands from consecutive registers. So a fragment that `IsRight` is loaded in
// another order, which saves moving it.
template <typename P, bool IsRight>
INLINE auto fragment_offset(u32 outer, u32 k) {
  const u32 lane = threadIdx.x % 32, line = lane % 8, low = lane / 8 % 2, high = lane / 16;
  const u32 outer_half = outer + (IsRight ? high : low) * 8;
  const u32 depth_half = k + (IsRight ? low : high) * P::chunk;
  if (P::along_depth) return P::offset(outer_half + line, depth_half);
  if (sizeof(typename P::Element) == 2) return P::offset(outer_half, depth_half + line);
  return P::offset(outer + lane / 4, k + lane % 4);
}

// The fragment that lies (outer, k) beyond the one at `offset`. See `Panel::beyond`.
template <bool IsRight, typename P, typename Offset>
INLINE Fragment load_fragment_beyond(P panel, Offset offset, u32 outer, u32 k) {
  constexpr bool is_tf32 = is_same<typename P::Element, float>;
  constexpr int second = IsRight ? 2 : 1, third = IsRight ? 1 : 2;
  Fragment f;
  if constexpr (P::along_depth) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[second]), "=r"(f.at[third]), "=r"(f.at[3])
                 : "r"(shared_address(panel.beyond(offset, outer, k))) : "memory");
  } else if constexpr (!is_tf32) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[second]), "=r"(f.at[third]), "=r"(f.at[3])
                 : "r"(shared_address(panel.beyond(offset, outer, k))) : "memory");
  } else {  // ldmatrix transposes only 16-bit elements.
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      f.at[n] = __float_as_uint(*panel.beyond(offset, outer + n % 2 * 8, k + n / 2 * 4));
    }
  }
  if constexpr (is_tf32) {
#pragma unroll
    for (u32& bits : f.at) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  }
  return f;
}

template <bool IsRight = false, typename P>
INLINE Fragment load_fragment(P panel, u32 outer, u32 k) {
  return load_fragment_beyond<IsRight>(panel, fragment_offset<P, IsRight>(outer, k), 0, 0);
}

#define MMA(shape, type)                                                                    \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "              \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
               : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])             \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[half]),   \
                 "r"(b.at[half + 2]))

// Adds a 16 x 16 result to four sums in each of the thread's two rows, or its left half to two.
template <typename T, int Halves = 2>
INLINE void mma(float* upper, float* lower, Fragment a, Fragment b) {
#pragma unroll
  for (int half = 0; half < Halves; ++half, upper += 2, lower += 2) {
    if constexpr (is_same<T, f16>) MMA("m16n8k16", "f16");
    else if constexpr (is_same<T, bf16>) MMA("m16n8k16", "bf16");
    else MMA("m16n8k8", "tf32");
  }
}

template <typename T>
INLINE u32 pair_of(float low, float high) {
  u32 bits;
  if constexpr (is_same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
