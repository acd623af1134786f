// Pairs each entry of a symmetric neighbor list with the entry of the opposite direction.
#pragma once

#include "core/warp.cuh"
#include "edge_attention/edge_math.h"

namespace meshattn::cuda {

// The first entry in which `node` lists `neighbor`, plus `repeat_index`. Returns -1 if that entry lists
// another.
template <class T>
__device__ __forceinline__ int64_t find_entry(const AttentionInputs<T>& in, int64_t node, int64_t neighbor,
                                              int64_t repeat_index = 0) {
  Span span = entries_of(in, node);
  const int64_t end = span.end;
  while (span.begin < span.end) {
    const int64_t middle = (span.begin + span.end) / 2;
    span = in.neighbours[middle] < neighbor ? Span{middle + 1, span.end} : Span{span.begin, middle};
  }
  const int64_t entry = span.begin + repeat_index;
  return entry < end && in.neighbours[entry] == neighbor ? entry : -1;
}

// Threads 0 to thread_count - 1, a multiple of 8, fill `reverse_entries`, with -1 for self edges and for
// neighbors out of range. Returns false if this thread found a one-way edge or descending offsets, which make
// lists overlap.
__device__ __forceinline__ bool fill_reverse_entries(const AttentionInputs<float>& in, int* reverse_entries,
                                                     int thread_index, int thread_count) {
  constexpr int kThreadsPerNode = 8;
  bool is_valid = true;
  for (int node = thread_index / kThreadsPerNode; node < in.nodes; node += thread_count / kThreadsPerNode) {
    const Span entries = entries_of(in, node);
    is_valid &= in.offsets[node] <= in.offsets[node + 1];
    for (int64_t entry = entries.begin + thread_index % kThreadsPerNode; entry < entries.end;
         entry += kThreadsPerNode) {
      const int64_t neighbor = node_at(in, entry);
      int64_t reverse_entry = -1;
      if (neighbor >= 0 && neighbor != node) {
        int64_t first_repeat = entry;
        while (first_repeat > entries.begin && in.neighbours[first_repeat - 1] == neighbor) --first_repeat;
        reverse_entry = find_entry(in, neighbor, node, entry - first_repeat);
        is_valid &= reverse_entry >= 0;
      }
      reverse_entries[entry] = int(reverse_entry);
    }
  }
  return is_valid;
}

}  // namespace meshattn::cuda
