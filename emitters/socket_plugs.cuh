// Follows a visitor that is compiled on its own. Each of its functions becomes a kernel that takes
// its arguments from the wires of socket_markers.cuh; the splicer pastes those kernels' bodies.
// Needs Accumulator, accumulator_count and tile_threads in namespace cutfuse_gemm.
#pragma once

#include "sockets.cuh"

namespace cutfuse_gemm {

__device__ __forceinline__ Operands const& plugged_operands(Operands const& parameter) {
#if CUTFUSE_ARRAY
  Operands const* entry;
  asm("mov.b64 %0, wire_operands;" : "=l"(entry));
  __builtin_assume(__isGlobal(entry));
  return *entry;
#else
  return parameter;
#endif
}

__device__ __forceinline__ unsigned plugged_shared() {
  unsigned shared;
  asm("mov.b32 %0, wire_shared;" : "=r"(shared));
  __builtin_assume(shared % 1024 == 0);
  return shared;
}

__device__ __forceinline__ int plugged_thread() {
  unsigned thread;
  asm("mov.b32 %0, wire_thread;" : "=r"(thread));
  return thread % tile_threads;  // A bound that the optimiser can use, at no cost after ptxas.
}

__device__ __forceinline__ Tile plugged_tile() {
  Tile tile;
  asm("mov.b32 %0, wire_row;" : "=r"(tile.row));
  asm("mov.b32 %0, wire_column;" : "=r"(tile.column));
  asm("mov.b32 %0, wire_batch;" : "=r"(tile.batch));
  asm("mov.b32 %0, wire_row_end;" : "=r"(tile.row_end));
  asm("mov.b32 %0, wire_number;" : "=r"(tile.number));
  return tile;
}

template <int Index>
__device__ __forceinline__ void plug_accumulator(float& value) {
  asm("mov.b32 %0, wire_acc%1;" : "=f"(value) : "n"(Index));
}

template <int Index>
__device__ __forceinline__ void plug_accumulator(int& value) {
  asm("mov.b32 %0, wire_acc%1;" : "=r"(value) : "n"(Index));
}

template <int First, int Count>
__device__ __forceinline__ void plug_accumulators(Accumulator* acc) {
  if constexpr (Count == 1) {
    plug_accumulator<First>(acc[First]);
  } else {
    plug_accumulators<First, Count / 2>(acc);
    plug_accumulators<First + Count / 2, Count - Count / 2>(acc);
  }
}

extern "C" __global__ void plug_start(const __grid_constant__ Operands operands) {
  visitor_start(plugged_operands(operands), plugged_shared());
}

#if CUTFUSE_HOPPER
extern "C" __global__ void plug_load(const __grid_constant__ Operands operands) {
  visitor_load(plugged_operands(operands), plugged_tile(), plugged_shared());
}
#endif

extern "C" __global__ void plug_store(const __grid_constant__ Operands operands) {
  Accumulator acc[accumulator_count];
  plug_accumulators<0, accumulator_count>(acc);
  visitor_store(plugged_operands(operands), plugged_tile(), plugged_shared(), plugged_thread(),
                acc);
}

extern "C" __global__ void plug_tail(const __grid_constant__ Operands operands) {
  visitor_tail(plugged_operands(operands), plugged_shared(), plugged_thread());
}

}  // namespace cutfuse_gemm
