// How the pieces of a split request reach the mergers, through scratch memory.
//
// A rank has a piece in at most two split requests: one that began at an earlier rank, and one that
// it begins. The merger of a rank works on the first kind. As in partials.cuh there is no counter
// to trust, so each writer leaves each of its readers a mark, which the reader wipes.
#pragma once
#include "mla/config.cuh"
#include "partials.cuh"

// Scratch has two records of record_bytes for each CTA, then a square of marks for each row tile. A
// record is the LSE of 64 rows, then the live rows in bf16, normalised over the piece's keys.
class PieceRecords {
 public:
  __device__ PieceRecords(const KernelParams& params, const Piece& split)
      : p(params), piece(split) {}

  __device__ int num_pieces() const { return piece.last_rank - piece.first_rank + 1; }

  // The mergers are those of the ranks after the first. They divide the rows, and if there are
  // enough of them, the columns into 2^column_parts_log2() parts.
  __device__ int column_parts_log2() const {
    const int rows = live_rows(p, piece.request), available = num_pieces() - 1;
    return (2 * rows <= available) + (4 * rows <= available) + (8 * rows <= available);
  }

  __device__ int num_mergers() const {
    return min(num_pieces() - 1, live_rows(p, piece.request)) << column_parts_log2();
  }

  __device__ float* lse_of(int rank, int row) const {
    const uint32_t record = (blockIdx.x * gridDim.y + rank) * 2 + (rank == piece.first_rank);
    return reinterpret_cast<float*>(p.scratch + record * p.record_bytes) + row;
  }

  __device__ uint16_t* row_of(int rank, int row) const {
    return reinterpret_cast<uint16_t*>(lse_of(rank, kTileRows)) + row * kLatentDim;
  }

  // One thread calls this for each merger, after a barrier with every thread that wrote.
  __device__ void publish(int merger) const {
    store_release(mark(blockIdx.y, piece.first_rank + 1 + merger), kRecordReady);
  }

  // One thread calls this for each piece, before a barrier with every thread that reads.
  __device__ void claim(int rank) const {
    await_mark(mark(rank, blockIdx.y));
    *mark(rank, blockIdx.y) = 0;
  }

 private:
  const KernelParams& p;
  const Piece& piece;

  __device__ uint64_t* mark(int writer, int reader) const {
    const uint32_t num_records = gridDim.x * gridDim.y * 2;
    auto* marks = reinterpret_cast<uint64_t*>(p.scratch + num_records * p.record_bytes);
    return marks + (blockIdx.x * gridDim.y + reader) * gridDim.y + writer;
  }
};

// With fixed chunks, scratch instead has most_chunks rows of bf16 for each query row of the call,
// and then as many LSEs. A second launch merges them, so it needs no marks.
class ChunkRecords {
 public:
  __device__ ChunkRecords(const KernelParams& params, const Request& request, int row)
      : p(params),
        first((int64_t{request.q_start} * p.group_size + blockIdx.x * kTileRows + row) *
              p.most_chunks) {}

  __device__ uint16_t* row_of(int chunk) const { return record(first + chunk); }

  __device__ float* lse_of(int chunk) const {
    const int64_t num_records = int64_t{p.num_q_tokens} * p.group_size * p.most_chunks;
    return reinterpret_cast<float*>(record(num_records)) + first + chunk;
  }

 private:
  const KernelParams& p;
  const int64_t first;

  __device__ uint16_t* record(int64_t index) const {
    return reinterpret_cast<uint16_t*>(p.scratch) + index * kLatentDim;
  }
};
