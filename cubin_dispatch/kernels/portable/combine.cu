// Combines the records that an attention launch left for its split requests, in a fixed order.
// A warp takes some columns of one row. The more splits, the more of its lanes divide those.
#include "portable/rows.cuh"
#include "portable/schedule.cuh"

namespace portable {

constexpr int kWarps = THREADS / 32;
constexpr int kBatch = 8;  // loads in flight

// How many lanes read one record.
__device__ int lanes_log2(uint32_t splits) {
  return max(5 - (32 - __clz((splits - 1) / kBatch)), 1);
}

__device__ uint32_t items_in_row(const Params& p, uint32_t splits) {
  return ((p.head_dim_v / 4 - 1) >> lanes_log2(splits)) + 1;
}

__device__ void combine(const Params& p, const Place& place) {
  const uint32_t splits = place.splits, parts = items_in_row(p, splits), row = place.item / parts;
  const int lanes = 1 << lanes_log2(splits), stride = 32 >> lanes_log2(splits);
  const int vector = place.item % parts * lanes + (lane_index() & lanes - 1);
  const bool is_inside = 4 * vector < p.head_dim_v;
  Partial total;
#pragma unroll 1
  for (int first = lane_index() >> lanes_log2(splits); first < splits; first += kBatch * stride) {
    Partial batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int split = first + i * stride;
      if (split >= splits || !is_inside) continue;
      const float4* record = record_at(p, place.first_record + row * splits + split);
      const float2 statistics = *reinterpret_cast<const float2*>(record);
      batch[i] = {statistics.x, statistics.y, record[1 + vector]};
    }
    total.merge(batch);
  }
#pragma unroll 1
  for (int distance = lanes; distance < 32; distance *= 2) {
    const auto other = [&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); };
    const float4 out = total.out;
    total.append({other(total.max),
                  other(total.sum),
                  {other(out.x), other(out.y), other(out.z), other(out.w)}});
  }
  if (!is_inside || lane_index() >= lanes) return;
  const uint32_t num_heads = p.num_kv_heads * p.group_size;
  const int token = place.job.request.q_start + row / num_heads, head = row % num_heads;
  const float factor =
      conclude_row(p, token, head, token_of_row(p, head), total.max, total.sum, vector == 0);
  const float4 out = total.out;
  store_columns<2>(p, first_element(p, token, head) + 4 * vector, factor,
                   {{out.x, out.y}, {out.z, out.w}});
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    KERNEL_NAME(const __grid_constant__ Params p) {
  Cursor cursor;
  const Cut cut = published_cut(p);
  Job job = job_of_lane(p, 0);
  if (p.batch_size > 32 && cut.split_tiles == kUncut) return;  // else the loads overlap
  cursor.start(cut, items_in_row(p, cut.most_splits) << p.tile_rows_log2);
  const auto count = [&](const Job& job, uint32_t splits) {
    return splits > 1 ? job.rows(p) * p.num_kv_heads * items_in_row(p, splits) : 0;
  };
  Place place;
  // Neighbouring items go to different SMs, since there are often few.
  uint32_t item = warp_index() * gridDim.x + blockIdx.x;
  while (cursor.find(p, job, item, count, place)) {
    combine(p, place);
    if ((item += gridDim.x * kWarps) >= cursor.most_items) return;
  }
}

}  // namespace portable
