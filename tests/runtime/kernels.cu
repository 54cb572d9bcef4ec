// Kernels for models that are fused by hand.

__device__ unsigned position() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Each form of the sum reports its width, so that a test can tell which one ran.
extern "C" __global__ void add_scalar(const float* a, const float* b, float* out, unsigned n,
                                      int* variant) {
  unsigned i = position();
  if (i < n) out[i] = a[i] + b[i];
  if (i == 0) *variant = 1;
}

extern "C" __global__ void add_vector(const float4* a, const float4* b, float4* out, unsigned n,
                                      int* variant) {
  unsigned i = position();
  if (i < n / 4) {
    float4 x = a[i], y = b[i];
    out[i] = make_float4(x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w);
  }
  if (i == 0) *variant = 4;
}

extern "C" __global__ void twice_reversed(const float* in, float* out, unsigned n) {
  unsigned i = position();
  if (i < n) out[i] = 2 * in[n - 1 - i];
}

extern "C" __global__ void reverse_through_shared(const float* in, float* out, unsigned n) {
  extern __shared__ float staged[];
  for (unsigned i = threadIdx.x; i < n; i += blockDim.x) staged[i] = in[i];
  __syncthreads();
  for (unsigned i = threadIdx.x; i < n; i += blockDim.x) out[i] = staged[n - 1 - i];
}

extern "C" __global__ void store(unsigned long long* out, unsigned at, unsigned long long value) {
  out[at] = value;
}

extern "C" __global__ void store32(unsigned long long* out, unsigned at, unsigned value) {
  out[at] = value;
}

extern "C" __global__ void put(int* out, int value) {
  if (position() == 0) *out = value;
}

extern "C" __global__ void copy(const int* in, int* out, unsigned n, int* copied) {
  unsigned i = position();
  if (i < n) out[i] = in[i];
  if (i == 0) *copied = 1;
}

// Whether this thread belongs to the last block to finish, and has added up all the blocks' sums.
__device__ bool add_up(const float* in, volatile float* sums, float* out, unsigned n,
                       unsigned* finished) {
  if (threadIdx.x) return false;
  float sum = 0;
  for (unsigned i = position(); i < min(n, position() + blockDim.x); ++i) sum += in[i];
  sums[blockIdx.x] = sum;
  __threadfence();
  if (atomicAdd(finished, 1) != gridDim.x - 1) return false;
  __threadfence();
  sum = 0;
  for (unsigned block = 0; block < gridDim.x; ++block) sum += sums[block];
  *out = sum;
  return true;
}

extern "C" __global__ void tally(const float* in, float* sums, float* out, unsigned n,
                                 unsigned* finished) {
  if (add_up(in, sums, out, n, finished)) atomicExch(finished, 0);
}

extern "C" __global__ void careless_tally(const float* in, float* sums, float* out, unsigned n,
                                          unsigned* finished) {
  add_up(in, sums, out, n, finished);
}
