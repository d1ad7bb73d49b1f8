// What each launch reads of its batch before anything else: a digest of the lengths, and a glance
// at the tables. That is enough to tell whether the saved schedule still holds.
#pragma once
#include "hopper/prefill/prefixes.cuh"

namespace prefill {

// It is read before any work starts, and so can live in the first math warp's own memory.
struct Survey {
  Params params;  // see complete_plan
  uint64_t warp_digests[kMathWarps];
  int warp_repeats[kMathWarps];  // keys that requests seem to share
};

__device__ inline Survey& survey_of(Shared& smem) {
  static_assert(sizeof(Survey) <= sizeof(WarpOutput));
  return reinterpret_cast<Survey&>(smem.output[0]);
}

// Runs on the math warps, each of which takes whole windows of 32 requests.
__device__ inline void survey_batch(const Params& p, Shared& smem) {
  const int warp = math_warp_index();
  uint64_t digest = kSavesSchedules && warp == kMathWarps - 2 ? digest_of_params(p) : 0;
  int repeats = 0;
  await_inputs();
  const int requests = kSavesSchedules ? searched_requests(p) : 0;
#pragma unroll 1
  for (int window = warp; window * 32 < requests; window += kMathWarps) {
    const int request = min(window * 32 + lane_index(), p.batch_size - 1);
    const int first_page = p.finds_prefixes ? TableRow(p, request).probe(0) : -1;
    const Job job(p, request);
    const uint64_t of_window = digest_of_warp(job.digest());
    if (lane_index() == 0) smem.plan.window_digests[window] = of_window;
    __syncwarp();
    digest ^= of_window;
    const int keys = window * 32 + lane_index() < p.batch_size ? job.sharable_keys() : 0;
    if (p.finds_prefixes) repeats += glance_at_tables(TableRow(p, request), keys, first_page);
  }
  if (lane_index() == 0) {
    survey_of(smem).warp_digests[warp] = digest + repeats;
    survey_of(smem).warp_repeats[warp] = repeats;
  }
  __syncwarp();
}

// These two run on one whole warp, once the survey is complete.

__device__ inline int keys_seen_twice(const Survey& survey) {
  const bool exists = kSavesSchedules && lane_index() < kMathWarps;
  return __reduce_add_sync(kAllLanes, exists ? survey.warp_repeats[lane_index()] : 0);
}

__device__ inline uint64_t fingerprint_of(const Survey& survey) {
  const int warp = fresh_lane_index();
  return digest_of_warp(kSavesSchedules && warp < kMathWarps ? survey.warp_digests[warp] : 0);
}

}  // namespace prefill
