// Work on a range of memory, shared among threads.
#pragma once

#include "kernels/device/packs.cuh"
#include "kernels/device/totals.cuh"

namespace meshccl::device {

// The threads that share a range, and this one's place among them.
struct Crew {
  u32 place;
  u32 size;

  static MESHCCL_DEVICE Crew of_track() { return {thread_index(), thread_count()}; }

  // Short ranges are spread over the grid by starting each at another track.
  static MESHCCL_DEVICE Crew of_grid(u32 first_track) {
    const u32 track = (track_index() + track_count() - first_track % track_count()) % track_count();
    return {track * thread_count() + thread_index(), track_count() * thread_count()};
  }
};

MESHCCL_DEVICE u32 packs_in(u32 bytes) {
  return (bytes + kPackBytes - 1) / kPackBytes;
}

// Deals the packs of a range to the threads, `kUnroll` at a time so that their loads overlap.
// `body(each)` gets one helping, and `each(f)` calls f(k, index) for the k-th pack in it.
template <int kUnroll, class Body>
MESHCCL_DEVICE void for_packs(Crew crew, u32 bytes, Body body) {
  const u32 packs = packs_in(bytes);
  for (u32 first = crew.place; first < packs; first += kUnroll * crew.size) {
    body([&](auto action) {
#pragma unroll
      for (int k = 0; k < kUnroll; ++k) {
        const u32 index = first + k * crew.size;
        if (index < packs) action(k, index);
      }
    });
  }
}

struct Folding {
  u8* target;
  u32 bytes;
  u32 source_count;
  Scale scale;

  MESHCCL_DEVICE bool is_copy() const { return source_count == 1 && scale == Scale::none; }
};

// Reduces sources in order, or copies one. `read(j, each, packs)` fetches a helping of source j.
template <class Element, int kUnroll, class Read>
MESHCCL_DEVICE void fold_range(Crew crew, const Folding& folding, const Reduction& reduction,
                               Read read) {
  if (folding.is_copy()) {
    for_packs<kUnroll>(crew, folding.bytes, [&](const auto& each) {
      Pack packs[kUnroll] = {};
      read(0, each, packs);
      each([&](int k, u32 index) { store_pack(folding.target, folding.bytes, index, packs[k]); });
    });
    return;
  }

  // Narrow elements take many registers a pack.
  constexpr int kTotals = Total<Element>::kCount > 8 ? 1 : kUnroll;
  for_packs<kTotals>(crew, folding.bytes, [&](const auto& each) {
    Total<Element> totals[kTotals] = {};
    for (u32 j = 0; j < folding.source_count; ++j) {
      Pack packs[kTotals] = {};
      read(j, each, packs);
      each([&](int k, u32 /*index*/) {
        const Total<Element> term(packs[k], reduction.dtype);
        if (j == 0) totals[k] = term;
        if (j > 0) totals[k].fold(reduction.op, term);
      });
    }
    each([&](int k, u32 index) {
      if (folding.scale == Scale::multiply) totals[k].multiply(reduction.factor);
      if (folding.scale == Scale::divide) totals[k].divide(reduction.divisor);
      store_pack(folding.target, folding.bytes, index, totals[k].pack(reduction.dtype));
    });
  });
}

// By one track. All-ones is NaN in every floating-point format but the two fnuz ones.
MESHCCL_DEVICE void fill_with_nan(u8* range, u32 bytes) {
  for (u32 index = thread_index(); index < packs_in(bytes); index += thread_count()) {
    store_pack(range, bytes, index, {{~0U, ~0U, ~0U, ~0U}});
  }
}

}  // namespace meshccl::device
