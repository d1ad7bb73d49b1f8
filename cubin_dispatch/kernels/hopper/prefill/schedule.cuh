// Keeps a launch's plan and work tiles for the next launches, since all layers of a step have the
// same lengths.
//
// Each saved part is sealed with its own digest and the fingerprint of all that it was made from,
// and is used only if both fit. Otherwise it is made again, to the same bits. So any launches may
// share this memory, even at the same time.
#pragma once
#include "common/digest.cuh"
#include "hopper/prefill/config.cuh"

namespace prefill {

// One whole warp opens, loads or stores it.
template <class Content, Part kPart>
class Sealed {
  static constexpr int kWords = sizeof(Content) / 4, kRounds = (kWords + 2 + 31) / 32;

 public:
  struct Copy {
    int32_t words[kRounds];

    // Returns the fingerprint that the content is right for.
    __device__ uint64_t open(int index, Content& content) const {
      uint64_t digest = 0;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int i = 32 * round + fresh_lane_index();
        const uint64_t word = static_cast<uint32_t>(words[round]);
        if (i < kWords) reinterpret_cast<int32_t*>(&content)[i] = word;
        digest ^= i < kWords ? digest_of(kPart, i, index, word) : word << 32 * (i - kWords & 1);
      }
      __syncwarp();
      return digest_of_warp(digest);
    }
  };

  __device__ Copy load() const {
    Copy copy;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int i = 32 * round + fresh_lane_index();
      copy.words[round] = i < kWords + 2 ? load_coherent(words + i) : 0;
    }
    return copy;
  }

  __device__ void store(int index, const Content& content, uint64_t fingerprint) {
    uint64_t digest = 0;
#pragma unroll 1
    for (int i = fresh_lane_index(); i < kWords; i += 32) {
      const int32_t word = words[i] = reinterpret_cast<const int32_t*>(&content)[i];
      digest ^= digest_of(kPart, i, index, word);
    }
    const uint64_t seal = fingerprint ^ digest_of_warp(digest);
    if (fresh_lane_index() < 2)
      words[kWords + fresh_lane_index()] = seal >> 32 * fresh_lane_index();
  }

 private:
  int32_t words[kWords + 2];
};

using SavedWork = Sealed<WorkExtent, Part::kWork>;
using SavedDivision = Sealed<Division, Part::kDivision>;
constexpr int kMostSavedWork = kSavesSchedules ? 8192 : 1;

struct alignas(128) Schedule {
  SavedWork work[kMostSavedWork];  // each CTA's first, and then the rest
  SavedDivision division;
};

// Two, since layers with a window often alternate with layers that have none.
__device__ Schedule schedules[2];

__device__ inline Schedule& schedule_of(const Params& p) { return schedules[p.schedule]; }

__device__ inline bool saves_schedule(const Params& p) {
  return kSavesSchedules && p.batch_size <= kMostSplitRequests;
}

// Of the launch's shape and all 32-bit fields, which come last. The scales differ among layers.
__device__ inline uint64_t digest_of_params(const Params& p) {
  const auto* words = reinterpret_cast<const uint32_t*>(&p);
  const auto place = [&](const float& field) {
    return reinterpret_cast<const uint32_t*>(&field) - words;
  };
  uint64_t digest = 0;
#pragma unroll
  for (int first = place(p.lse_unit); first < sizeof(p) / 4; first += 32) {
    const int i = first + fresh_lane_index();
    const bool is_scale = i == place(p.qk_scale) || i == place(p.out_scale) ||
                          i == place(p.q_scale) || i == place(p.k_scale) || i == place(p.v_scale);
    if (i < sizeof(p) / 4 && !is_scale)
      digest ^= digest_of(Part::kParams, i, words[i], gridDim.x, cluster_size());
  }
  return digest_of_warp(digest);
}

}  // namespace prefill
