// Groups the requests whose page tables begin with the same pages, and leaves the groups in
// scratch.
//
// It compares the tables at a few depths, groups each request with those that agree at its best
// depth, and only then checks every entry of the prefix. Runs on the planners of one CTA.
#pragma once
#include "hopper/prefill/job.cuh"

namespace prefill {

// Lives where the stages will be. Each array has an entry for each request.
class PrefixSearch {
 public:
  __device__ void run(const Params& p) {
    const int requests = searched_requests(p);
    read_tables(p, requests);
    choose_depths(requests);
    if (math_warp_index() == 0) drop_what_has_no_room(p, requests);
    sync_planners();
    choose_leaders(requests);
    if (math_warp_index() == 0) place_members(requests);
    compare_with_leaders(p, requests);
    sync_planners();
    if (math_warp_index() == 0) write_groups(p, requests);
    sync_planners();
    write_members(p, requests);
    sync_planners();
    if (planner_index() == 0) scratch_of(p).grouping.digest = digest;
  }

 private:
  static constexpr int kMost = kMostSplitRequests, kNone = -1;
  using PerRequest = int[kMost];

  uint64_t digest;  // of the groups and their members
  PerRequest first_entries, first_tokens, keys;
  uint8_t tokens[kMost];
  float gains[kMost];
  PerRequest choices;  // kDepths * the first request that agrees + the depth
  short leaders[kMost], places[kMost];
  PerRequest prefixes, group_tokens;  // at each leader
  union {
    PerRequest probes[kDepths];
    struct {
      int number, list_start;
    } groups[kMost];  // at each leader
  };
  int longest_prefix, has_mates[kDepths];
  // A hash table of the values in one array.
  struct Slot {
    int value, first, count;
  } slots[2 * kMost];

  template <class Visit>
  __device__ static void for_each(int count, Visit visit) {
#pragma unroll 1
    for (int i = planner_index(); i < count; i += 32 * kMathWarps) visit(i);
  }

  // Each array gets a part of the table, of this many slots.
  __device__ static int slots_log2(int requests) { return max(32 - __clz(2 * requests - 1), 6); }

  // Calls visit(array, request, the first with the same value, how many have it) unless the value
  // is rare. One thread makes all calls for a request.
  template <class Visit>
  __device__ void for_each_repeated(const PerRequest* arrays, int count, int requests,
                                    Visit visit) {
    const int bits = slots_log2(requests), size = 1 << bits;
    const auto slot_of = [&](int array, int value) {
#pragma unroll 1
      for (uint32_t i = value * 0x9e3779b1u >> 32 - bits;; i = (i + 1) & (size - 1)) {
        const int held = atomicCAS(&slots[array * size + i].value, kNone, value);
        if (held == kNone || held == value) return array * size + i;
      }
    };
    for_each(count * size, [&](int i) { slots[i] = {kNone, kMost, 0}; });
    sync_planners();
    // Atomics on one word take turns, so one lane speaks for all that have its value.
    for_each(count * size / 2, [&](int i) {
      const int array = i >> bits - 1, r = i & (size / 2 - 1);
      const int value = r < requests ? arrays[array][r] : kNone;
      const uint32_t mates = __match_any_sync(kAllLanes, value);
      const int speaker = __ffs(mates) - 1;
      int place = kNone;
      if (value >= 0 && lane_index() == speaker) {
        place = slot_of(array, value);
        atomicMin(&slots[place].first, r);
        atomicAdd(&slots[place].count, __popc(mates));
      }
      places[i] = __shfl_sync(kAllLanes, place, speaker);
    });
    sync_planners();
    for_each(requests, [&](int r) {
#pragma unroll 1
      for (int array = 0; array < count; ++array) {
        const int place = places[array * size / 2 + r];
        if (place >= 0 && slots[place].count > 1)
          visit(array, r, slots[place].first, slots[place].count);
      }
    });
    sync_planners();
  }

  __device__ void read_tables(const Params& p, int requests) {
    if (planner_index() < kDepths) has_mates[planner_index()] = false;
    if (planner_index() == 0) longest_prefix = 0;
    if (planner_index() == 0) digest = digest_of(Part::kSearch, 0);
    for_each(requests, [&](int r) {
      const TableRow row(p, r);
      int pages[kDepths];
#pragma unroll
      for (int depth = 0; depth < kDepths; ++depth) pages[depth] = row.probe(depth);
      const Job job(p, r);
#pragma unroll
      for (int depth = 0; depth < kDepths; ++depth)
        probes[depth][r] = kLeastPrefixKeys << depth <= job.sharable_keys() ? pages[depth] : kNone;
      first_entries[r] = row.first;
      first_tokens[r] = job.query.start;
      tokens[r] = job.query.length;
      keys[r] = prefixes[r] = job.sharable_keys();
      gains[r] = group_tokens[r] = 0;
      choices[r] = leaders[r] = kNone;
    });
  }

  // A pair does not leave a crowd for twice the depth, since the crowd may go nearly as far.
  __device__ void choose_depths(int requests) {
    const int together = min(2 * kMost >> slots_log2(requests), kDepths);
#pragma unroll 1
    for (int least = 0; least < kDepths && (least == 0 || has_mates[least - 1]);
         least += together) {
      const auto consider = [&](int deeper, int r, int first, int count) {
        const int depth = least + deeper;
        const float share = 1 - fast_reciprocal(count), gain = share * share * (1 << depth);
        if (r == first) atomicOr(&has_mates[depth], true);
        if (gain <= gains[r]) return;
        gains[r] = gain;
        choices[r] = first * kDepths + depth;
      };
      for_each_repeated(probes + least, together, requests, consider);
    }
  }

  // A member needs two records for each token, and a third is left for cutting.
  __device__ void drop_what_has_no_room(const Params& p, int requests) {
    int room = min(p.num_records / 3, kMostSharedTokens);
#pragma unroll 1
    for (int first = 0; first < requests; first += 32) {
      const int r = first + lane_index();
      room -= inclusive_sum(r < requests && choices[r] >= 0 ? tokens[r] : 0);
      if (room < 0 && r < requests) choices[r] = kNone;
      room = __shfl_sync(kAllLanes, room, 31);
    }
  }

  // What follows the next depth is hardly ever shared, and is not compared.
  __device__ void choose_leaders(int requests) {
    for_each_repeated(&choices, 1, requests, [&](int, int r, int first, int) {
      const int depth = choices[r] % kDepths;
      const int most = depth + 1 < kDepths ? min(keys[r], kLeastPrefixKeys << depth + 1) : keys[r];
      leaders[r] = first;
      atomicMin(&prefixes[first], most - most % kTileKeys);
    });
    for_each(requests, [&](int r) {
      keys[r] = leaders[r] >= 0 && leaders[r] != r ? prefixes[leaders[r]] : 0;
      if (keys[r] > 0) atomicMax(&longest_prefix, keys[r]);
    });
    sync_planners();
  }

  // In the order of the batch, so that a token has the same neighbours in every run.
  __device__ void place_members(int requests) {
#pragma unroll 1
    for (int first = 0; first < requests; first += 32) {
      const int r = first + lane_index();
      const int leader = r < requests ? leaders[r] : kNone, mine = leader >= 0 ? tokens[r] : 0;
      const uint32_t mates = __match_any_sync(kAllLanes, leader);
      int place = leader >= 0 ? group_tokens[leader] : 0;
#pragma unroll
      for (int bit = 1; bit <= kMostMemberTokens; bit *= 2) {
        place +=
            bit * __popc(__ballot_sync(kAllLanes, mine & bit) & mates & low_bits(lane_index()));
      }
      __syncwarp();
      if (leader >= 0) places[r] = place;
      if (leader >= 0 && mates >> lane_index() == 1) group_tokens[leader] = place + mine;
      __syncwarp();
    }
  }

  // The entry at which this lane's first differing word starts, or kNone.
  template <class Word, int kLanes, int kLoads>
  __device__ static int first_difference(const int32_t* mine, const int32_t* theirs, int count) {
    constexpr int kWidth = sizeof(Word) / 4;
    const int first = planner_index() % kLanes * kWidth;
    const auto* ours = reinterpret_cast<const Word*>(mine + first);
    const auto* others = reinterpret_cast<const Word*>(theirs + first);
    Word a[kLoads] = {}, b[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (i * kLanes * kWidth >= count - first) continue;
      a[i] = ours[i * kLanes];
      b[i] = others[i * kLanes];
    }
    int found = kNone;
#pragma unroll
    for (int i = kLoads - 1; i >= 0; --i) {
      if (differ(a[i], b[i])) found = first + i * kLanes * kWidth;
    }
    return found;
  }

  __device__ static bool differ(int a, int b) { return a != b; }
  __device__ static bool differ(int4 a, int4 b) {
    return (a.x ^ b.x) | (a.y ^ b.y) | (a.z ^ b.z) | (a.w ^ b.w);
  }

  // Eight lanes take a run of one member's entries, with all their loads in flight at once.
  __device__ void compare_with_leaders(const Params& p, int requests) {
    constexpr int kLanes = 8, kRun = kLaunchRegisters > 128 ? 256 : 128;
    const auto entries_for = [&](int keys) { return keys ? page_number(p, keys - 1) + 1 : 0; };
    const int runs = (entries_for(longest_prefix) + kRun - 1) / kRun;
    int r = planner_index() / kLanes;
#pragma unroll 1
    for (int run = 0;; r += 32 * kMathWarps / kLanes) {
#pragma unroll 1
      for (; r >= requests; r -= requests) ++run;
      if (run >= runs) break;
      const int first = run * kRun, count = min(entries_for(keys[r]) - first, kRun);
      if (count <= 0) continue;
      const auto entries_of = [&](int its) { return table_at(p, its, first_entries[its]) + first; };
      const int32_t *mine = entries_of(r), *theirs = entries_of(leaders[r]);
      const auto addresses = reinterpret_cast<uint64_t>(mine) | reinterpret_cast<uint64_t>(theirs);
      const int differs_at =
          addresses % 16 == 0 && count % 4 == 0
              ? first_difference<int4, kLanes, kRun / kLanes / 4>(mine, theirs, count)
              : first_difference<int, kLanes, kRun / kLanes>(mine, theirs, count);
      if (differs_at == kNone) continue;
      const int common = (first + differs_at) * p.tokens_per_page;
      atomicMin(&prefixes[leaders[r]], common - common % kTileKeys);
    }
  }

  __device__ void write_groups(const Params& p, int requests) {
    Grouping& grouping = scratch_of(p).grouping;
    int found = 0, listed = 0;
#pragma unroll 1
    for (int first = 0; first < requests; first += 32) {
      const int r = first + lane_index();
      const bool leads = r < requests && leaders[r] == r && prefixes[r] >= kLeastPrefixKeys / 2;
      const int count = leads ? group_tokens[r] : 0;
      found += inclusive_sum(int{leads});
      listed += inclusive_sum(count);
      if (r < requests) groups[r] = {leads ? found - 1 : kNone, listed - count};
      if (leads) {
        grouping.groups[found - 1] = {r, first_entries[r], static_cast<short>(listed - count),
                                      static_cast<short>(count), prefixes[r]};
        add_digest(digest, digest_of(Part::kGroup, r, first_entries[r], listed, count));
      }
      found = __shfl_sync(kAllLanes, found, 31);
      listed = __shfl_sync(kAllLanes, listed, 31);
    }
    if (lane_index() == 0) {
      grouping.num_groups = found;
      grouping.shared_tokens = listed;
    }
  }

  __device__ void write_members(const Params& p, int requests) {
    Grouping& grouping = scratch_of(p).grouping;
    uint64_t mine = 0;
    for_each(requests, [&](int r) {
      const int leader = leaders[r];
      Member member = {};
      if (leader >= 0 && groups[leader].number >= 0) {
        member = {prefixes[leader], groups[leader].number, groups[leader].list_start + places[r]};
        mine ^= digest_of(Part::kMember, r, member.prefix_keys, member.group, member.list_position);
#pragma unroll 1
        for (int token = 0; token < tokens[r]; ++token) {
          grouping.token_list[member.list_position + token] = first_tokens[r] + token;
        }
      }
      grouping.members[r] = member;
    });
    mine = digest_of_warp(mine);
    if (lane_index() == 0) add_digest(digest, mine);
  }
};

}  // namespace prefill
