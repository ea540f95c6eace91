// How a Hopper visitor's threads and the TMA unit take turns with shared memory.
//
// Inputs pass from the producer warp to the consumers through rings of slots. Outputs are written
// by a group of 128 threads, whose leader hands them to TMA. The order of fences and barriers is
// that of CUTLASS's sm90_epilogue_tma_warpspecialized.hpp, with one barrier for each step.
#pragma once

#include "fragments.cuh"

namespace cutfuse {

// One lane of a converged warp, and always the same one.
CUTFUSE_INLINE bool elect_lane() {
  unsigned elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

CUTFUSE_INLINE void wait_for_phase(unsigned barrier, unsigned parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra WAIT; }"
      :: "r"(barrier), "r"(parity) : "memory");
}

CUTFUSE_INLINE void arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Orders this thread's reads and writes of shared memory before TMA's. A barrier alone does not: an
// arrival can overtake a load whose value has not been used yet.
CUTFUSE_INLINE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Use number `count` of a ring of `Stages` slots of `Bytes`. Each slot has two barriers: `full`
// completes a phase when its data has come, and `empty` when every consumer has read it. Both sides
// derive `count` from the tile's number, so neither keeps any state between tiles.
template <int DataOffset, int EarlierSlots, int Stages, int Bytes> struct Slot {
  // The barriers of all rings lie in the 256 bytes before the visitor's memory.
  static constexpr unsigned barriers_before = 256 - 16 * EarlierSlots;
  static_assert(EarlierSlots + Stages <= 16);
  unsigned data, full, empty, parity;

  CUTFUSE_INLINE Slot(unsigned shared, unsigned count)
      : data(shared + DataOffset + count % Stages * Bytes),
        full(shared - barriers_before + count % Stages * 16),
        empty(full + 8),
        parity(count / Stages % 2) {}

  // The fence that CUTLASS runs next, for its own pipelines' barriers, covers these too.
  static CUTFUSE_INLINE void initialize(unsigned shared, int producers, int consumers) {
#pragma unroll
    for (int i = 0; i < 2 * Stages; ++i)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                   :: "r"(shared - barriers_before + 8 * i), "r"(i % 2 ? consumers : producers)
                   : "memory");
  }

  // The producer's side. A new barrier lets the first round through.
  CUTFUSE_INLINE void wait_until_empty() const { wait_for_phase(empty, parity ^ 1); }
  CUTFUSE_INLINE void publish() const { arrive(full); }
  CUTFUSE_INLINE void expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(full), "r"(bytes) : "memory");
  }

  // The consumers' side. If TMA fills the slot, `fence_for_tma` comes between reads and `release`.
  CUTFUSE_INLINE void wait_until_full() const { wait_for_phase(full, parity); }
  CUTFUSE_INLINE void release() const { arrive(empty); }
};

// The leader waits until all but the last `Pending` steps' stores have read their boxes.
template <int Pending> CUTFUSE_INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(Pending) : "memory");
}

// A group's way out through `Stages` (two or more) sets of boxes, which steps use in turn.
template <int Stages> struct Outbox {
  int group;
  bool leads;  // whether this is the group's first warp

  CUTFUSE_INLINE explicit Outbox(int group) : group(group), leads(uniform(warp_in_group()) == 0) {}

  // Before step 0: frees every stage.
  CUTFUSE_INLINE void open() const {
    if (leads) wait_for_stores<0>();
    sync_group(group);
  }

  // After writing a step's boxes. On return the leader may store them, and the next step's stage
  // is free: its last user was `Stages - 1` steps before this one.
  CUTFUSE_INLINE void seal(int step, int steps) const {
    fence_for_tma();
    if (step >= Stages - 1 && step < steps - 1 && leads) wait_for_stores<Stages - 2>();
    sync_group(group);
  }

  // The leader runs `store_boxes`.
  template <class Stores> CUTFUSE_INLINE void send(Stores store_boxes) const {
    if (leads && elect_lane()) {
      store_boxes();
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
    // For speed only. Without it, ptxas puts the stores off until the next step has been computed.
    __syncwarp();
  }
};

CUTFUSE_INLINE void prefetch_tensor_map(TensorMap const& map) {
  asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory");
}

// One TMA instruction for each rank. %0 is the map, %1 the box, %2 the barrier, and the coordinates
// follow.
#define CUTFUSE_TMA(before, after)                                                              \
  const int c[5] = {coordinates...};                                                            \
  constexpr int rank = sizeof...(coordinates);                                                  \
  if constexpr (rank == 2) CUTFUSE_TMA_AT(before "2d" after("{%3, %4}"));                       \
  if constexpr (rank == 3) CUTFUSE_TMA_AT(before "3d" after("{%3, %4, %5}"));                   \
  if constexpr (rank == 4) CUTFUSE_TMA_AT(before "4d" after("{%3, %4, %5, %6}"));               \
  if constexpr (rank == 5) CUTFUSE_TMA_AT(before "5d" after("{%3, %4, %5, %6, %7}"))
#define CUTFUSE_TMA_AT(instruction)                                                             \
  asm volatile(instruction :: "l"(&map), "r"(box), "r"(barrier),                                \
               "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]) : "memory")
#define CUTFUSE_LOAD(at) \
  ".shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%0, " at "], [%2];"
#define CUTFUSE_STORE(at) ".global.shared::cta.bulk_group [%0, " at "], [%1];"
#define CUTFUSE_PREFETCH(at) ".L2.global [%0, " at "];"

template <class... Ints>
CUTFUSE_INLINE void load_box(TensorMap const& map, unsigned box, unsigned barrier,
                             Ints... coordinates) {
  CUTFUSE_TMA("cp.async.bulk.tensor.", CUTFUSE_LOAD);
}

template <class... Ints>
CUTFUSE_INLINE void store_box(TensorMap const& map, unsigned box, Ints... coordinates) {
  const unsigned barrier = 0;
  CUTFUSE_TMA("cp.async.bulk.tensor.", CUTFUSE_STORE);
}

// Brings a box into L2.
template <class... Ints>
CUTFUSE_INLINE void prefetch_box(TensorMap const& map, Ints... coordinates) {
  const unsigned box = 0, barrier = 0;
  CUTFUSE_TMA("cp.async.bulk.prefetch.tensor.", CUTFUSE_PREFETCH);
}

}  // namespace cutfuse
