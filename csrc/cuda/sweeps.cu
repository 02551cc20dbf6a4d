// What lies between two sweeps: a warp compares a row's proposals with its guess, and plans.
#include "launch.cuh"

namespace gwk::cuda {
namespace {

// The guess of token t's output, which is the input of token t + 1.
__device__ float* guess_of(const Sweeps& s, std::int64_t row) {
  return s.trail + (row * (s.tokens + 1) + 1) * s.patch_size;
}

__global__ void begin_sweeps_kernel(const Sweeps s, const Job job) {
  float* guess = guess_of(s, blockIdx.x);
  for (int i = job.known * s.patch_size + threadIdx.x; i < s.tokens * s.patch_size; i += kWarp) {
    guess[i] = 0;
  }
  if (threadIdx.x == 0) s.plans[blockIdx.x] = kNear;
}

__global__ void end_sweep_kernel(const Sweeps s, const Job job, const bool refresh) {
  const std::int64_t row = blockIdx.x;
  const Plan plan = s.plans[row];
  if (plan == kSettled) return;
  float* __restrict__ guess = guess_of(s, row);
  const int branch = s.edge_on && s.edge_on[row];
  const float* __restrict__ proposals =
      s.proposals + row * s.tokens * kProposal + branch * s.patch_size;
  float change = 0, size = 0;  // fmaxf drops NaN, so a bad row settles at once
  constexpr int kInFlight = 8;
  const int end = job.steps * s.patch_size;
  for (int first = job.known * s.patch_size + threadIdx.x; first < end;
       first += kInFlight * kWarp) {
    float proposal[kInFlight], old[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned at = min(first + i * kWarp, end - 1);
      const float* parts = proposals + at / s.patch_size * kProposal + at % s.patch_size;
      proposal[i] = parts[0] + parts[kProposal / 2];
      old[i] = first + i * kWarp < end ? guess[at] : proposal[i];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      change = fmaxf(change, fabsf(proposal[i] - old[i]));
      size = fmaxf(size, fabsf(proposal[i]));
      if (first + i * kWarp < end) guess[first + i * kWarp] = proposal[i];
    }
  }
  change = group_max(change, kWarp), size = group_max(size, kWarp);
  if (threadIdx.x > 0) return;
  s.plans[row] = plan == kWhole && change <= s.tolerance * size ? kSettled
                 : refresh || change <= s.close * size          ? kWhole
                                                                : kNear;
}

}  // namespace

void begin_sweeps(const Sweeps& sweeps, Job job, Stream stream) {
  launch(begin_sweeps_kernel, job.rows, kWarp, 0, stream, sweeps, job);
}

void end_sweep(const Sweeps& sweeps, Job job, bool refresh, Stream stream) {
  launch(end_sweep_kernel, job.rows, kWarp, 0, stream, sweeps, job, refresh);
}

}  // namespace gwk::cuda
