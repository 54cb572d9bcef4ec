// softmax(score(Q K)) V without the scores in memory: the online softmax keeps, for each row, a
// peak among the scores so far, and sums that are relative to it.
//
// `score(row, key, x)` turns products into scores in place. Q and K are loaded by (row or key,
// feature), and V by (feature, key).

constexpr float log2_e = 1.44269504f;

INLINE float minus_infinity() { return __uint_as_float(0xff800000); }

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `rate` is log2(e), times any factor that `score` has left out.
// While every key is hidden the peak is -inf, and subtracting it would give NaN.
INLINE float weight(float score, float peak, float rate = log2_e) {
  return power_of_two((score - (peak == minus_infinity() ? 0 : peak)) * rate);
}

// `zeroes` is the model's guard, which makes zero of weights that are NaN. Their sums then hold NaN
// only where a value is not finite, as the model's do, and the total alone shows such a row.
INLINE float guarded(float weight, bool zeroes) { return zeroes ? fmaxf(weight, 0) : weight; }

// A row without weights is NaN, as Softmax makes it. Adding 0 drops the sign that a sum had.
INLINE float normalised(float sum, float factor, float total, bool zeroes) {
  return zeroes && !(total > 0) ? sum * 0 + 0 : sum * factor;
}
