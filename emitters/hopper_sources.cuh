// How a Hopper GEMM's operands reach shared memory: by TMA, into the layouts that CUTLASS's
// mainloop reads. gemm/sources.py makes the descriptors that match.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

namespace cutfuse_gemm {

struct alignas(64) TensorMap {
  char bytes[128];
};

// A's matrices, then B's: a paired operand has two.
constexpr int matrix_count = 2 + paired_a + paired_b;

struct Sources {
  TensorMap maps[matrix_count];
  int batch_steps[matrix_count];  // 0 broadcasts
  // Index j of a pair is at coordinates (j % run, j / run), and one box holds box_rows of them.
  int run, box_rows;
  // A nested batch has two coordinates: with e = batch / repeat, they are e % batch_run and
  // e / batch_run * run_step.
  struct Nesting {
    unsigned repeat, batch_run, run_step;
  } nestings[nested_batch ? matrix_count : 1];
};

CUTFUSE_FIELD(Sources, maps)
CUTFUSE_FIELD(Sources, batch_steps)
CUTFUSE_FIELD(Sources, run)
CUTFUSE_FIELD(Sources, box_rows)
CUTFUSE_FIELD(Sources, nestings)

// Loads one operand's tiles. The `Sharers` CTAs that need the same tile each load a part of it, and
// multicast that to the others.
template <class Element, int First, int Rows, bool KMajor, bool Paired, int Sharers>
struct Loader {
  static constexpr int row_bytes = 128;  // one row of one K tile
  static constexpr int stage_bytes = Rows * row_bytes;
  static constexpr int matrix_rows = Paired ? Rows / 2 : Rows;
  // The widest swizzle atom, in 16-bit elements, that divides an M- or N-major tile.
  static constexpr int atom_rows = cute::gcd(matrix_rows, 64);

  static constexpr auto atom() {
    using namespace cute::GMMA;
    if constexpr (KMajor) return Layout_K_SW128_Atom<Element>{};
    else if constexpr (atom_rows == 64) return Layout_MN_SW128_Atom<Element>{};
    else if constexpr (atom_rows == 32) return Layout_MN_SW64_Atom<Element>{};
    else if constexpr (atom_rows == 16) return Layout_MN_SW32_Atom<Element>{};
    else return Layout_MN_INTER_Atom<Element>{};
  }

  Sources const& sources;
  int index, run_index = 0;  // the tile's origin
  int batch, outer_batch = 0, rank;
  uint16_t sharers;  // a mask of ranks in the cluster

  __device__ Loader(Sources const& sources, int origin, int batch, int rank, uint16_t sharers)
      : sources(sources), index(origin), batch(batch), rank(rank), sharers(sharers) {
    if constexpr (Paired) {
      run_index = unsigned(origin) / sources.run;
      index -= run_index * sources.run;
    }
    if constexpr (nested_batch) {
      auto nesting = sources.nestings[First];
      unsigned entry = unsigned(batch) / nesting.repeat;
      this->batch = entry % nesting.batch_run;
      outer_batch = entry / nesting.batch_run * nesting.run_step;
    }
  }

  template <class... Coordinates>
  __device__ void copy(void const* map, uint64_t* barrier, char* to, Coordinates... at) const {
    constexpr auto hint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    if constexpr (Sharers > 1) {
      cute::SM90_TMA_LOAD_MULTICAST::copy(map, barrier, sharers, hint, to, at...);
    } else {
      cute::SM90_TMA_LOAD::copy(map, barrier, hint, to, at...);
    }
  }

  template <class... Coordinates>
  __device__ void box(int matrix, uint64_t* barrier, char* to, Coordinates... at) const {
    int entry = batch < 0 ? -1 : batch * sources.batch_steps[matrix];
    if constexpr (nested_batch) copy(&sources.maps[matrix], barrier, to, at..., entry, outer_batch);
    else copy(&sources.maps[matrix], barrier, to, at..., entry);
  }

  __device__ void half(int which, uint64_t* barrier, char* stage, int k) const {
    char* to = stage + which * matrix_rows * row_bytes;
    int within = index, run = run_index;
#pragma unroll 1
    for (int row = 0; row < matrix_rows; row += sources.box_rows) {
      if constexpr (KMajor) box(First + which, barrier, to + row * row_bytes, k, within, run);
      else box(First + which, barrier, to + row * row_bytes, within, k, run);
      within += sources.box_rows;
      if (within == sources.run) within = 0, ++run;
    }
  }

  __device__ void load(uint64_t* barrier, char* stage, int k) const {
    if constexpr (Paired) {
      if (Sharers == 1 || rank == 0) half(0, barrier, stage, k);
      if (Sharers == 1 || rank == 1) half(1, barrier, stage, k);
    } else if constexpr (KMajor) {
      int row = rank * (Rows / Sharers);
      box(First, barrier, stage + row * row_bytes, k, index + row);
    } else {
      int depth = rank * (tile_k / Sharers);
      char* to = stage + depth * atom_rows * sizeof(Element);
#pragma unroll
      for (int row = 0; row < Rows; row += atom_rows) {
        box(First, barrier, to + row * row_bytes, index + row, k + depth);
      }
    }
  }
};

using LoaderA = Loader<ElementA, 0, tile_m, a_k_major, paired_a, cluster_n>;
using LoaderB = Loader<ElementB, 1 + paired_a, tile_n, b_k_major, paired_b, cluster_m>;

}  // namespace cutfuse_gemm
