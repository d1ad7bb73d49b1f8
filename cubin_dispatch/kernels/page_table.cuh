// Finds a key's page, for any page size, in a table with a row for each request or in a flat one.
#pragma once
#include "ptx.cuh"

// key / tokens_per_page; exact for any key that is not negative.
__device__ inline int page_number(const KernelParams& p, int key) {
  return __umulhi(2u * key, p.page_reciprocal) >> p.tokens_per_page_log2;
}

__device__ inline int slot_number(const KernelParams& p, int key) {
  return key - page_number(p, key) * p.tokens_per_page;
}

// How many keys a request's entries can name. Offsets that leave the table give it none.
__device__ inline int capacity_of(const KernelParams& p, int request) {
  if (!p.page_offsets) return p.kv_capacity;
  const int start = load_coherent(p.page_offsets + request);
  const int end = load_coherent(p.page_offsets + request + 1);
  if (start < 0 || end < start || end > p.table_width) return 0;
  return min(static_cast<int64_t>(end - start) * p.tokens_per_page, int64_t{p.kv_capacity});
}

// Where in its row a request's entries start. Those for `kv_len` keys, which must be within the
// capacity, stay inside the table even if the offsets have changed since.
__device__ inline int first_entry_of(const KernelParams& p, int request, int kv_len) {
  if (!p.page_offsets) return 0;
  const int pages = page_number(p, kv_len + p.tokens_per_page - 1);
  return min(max(load_coherent(p.page_offsets + request), 0), p.table_width - pages);
}

__device__ inline const int32_t* entries_of(const KernelParams& p, int request, int first_entry) {
  return p.page_table + request * p.table_request_stride + first_entry;
}
