// The contract between a GEMM and its visitor, which is generated text that defines:
//
//   struct Operands;  // the kernel's second parameter
//   __device__ __forceinline__ void visitor_start(Operands const&, unsigned shared);
//   __device__ __forceinline__ void visitor_load(Operands const&, Tile, unsigned shared);
//   __device__ __forceinline__ void visitor_store(Operands const&, Tile, unsigned shared,
//                                                 int thread, Accumulator const (&acc)[N]);
//   __device__ __forceinline__ void visitor_tail(Operands const&, unsigned shared, int thread);
//
// Accumulator is float or int. `shared` is the shared-space address, a multiple of 1024, of the
// visitor's own memory; on Hopper, the 256 bytes before it are the visitor's too. No register
// outlives a call, and static __shared__ variables are refused. The GEMM's own names are all in
// namespace cutfuse_gemm, except the kernel `gemm`.
//
// visitor_start  One thread, once, with a CTA-wide sync between it and every other socket. It sets
//                up barriers and prefetches descriptors. It alone runs before griddepcontrol.wait,
//                so it must not read or write global memory.
// visitor_load   Hopper only. All 32 lanes of the epilogue's producer warp, once for each tile
//                whose epilogue this CTA runs, as far ahead as the visitor's own barriers let it.
//                It has 24 to 40 registers.
// visitor_store  Every thread that holds a part of the tile. `thread` runs from 0 to 128 * groups
//                (it is not threadIdx.x, but equals it modulo 128). Group g = thread / 128 holds
//                block b, of 64 rows, at row 64 * (g + b * groups), in acc[b * tile_n / 2 + i]:
//                  row    = 16 * (thread / 32 % 4) + lane / 4 + 8 * (i / 2 % 2)
//                  column = 8 * (i / 4) + 2 * (lane % 4) + i % 2
//                Cooperative's two groups run it at once, with no sync between them.
//                Pingpong's take turns: one's store and tail end before the other's store.
// visitor_tail   The same threads, after their last store; under pingpong, after every store. Bulk
//                stores must have finished reading shared memory when it returns.
//
// Named barriers 8 to 15 are the visitor's. A tile may lie partly or wholly out of bounds, and its
// accumulators hold anything there.
//
// In Array mode, Operands is the item's entry of a table in global memory (the first item's, in
// start and tail), aligned to 128 bytes. The host wrote it, so a thread must run
// fence.proxy.tensormap::generic.acquire.sys on a tensor map there before using it.
#pragma once

struct Tile {
  // The origin, as the tensor cores see it: with swapped operands, `row` runs along the product's
  // N. Along a paired axis it counts pairs, and the tile's second half holds the same pairs'
  // second members.
  int row, column;
  // batch * slices + slice under parallel split-K; 0 in grouped and Array launches.
  int batch;
  // Grouped launches only. `row` is then any row, not a multiple of the tile's height, and the rows
  // from row_end on belong to other tiles, and must be neither written nor reduced.
  int row_end;
  // How many epilogues this CTA began before this one; the same in load and store. Under pingpong,
  // its parity is the warpgroup.
  unsigned number;
};
