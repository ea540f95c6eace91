// Stands in for the visitor while a GEMM is compiled on its own. Each socket copies its arguments
// to wires, which are PTX registers that the splicer declares, and leaves a comment where the
// splicer pastes the visitor's code. socket_plugs.cuh is the other end.
#pragma once

#include "sockets.cuh"

// The splicer gives the kernel's second parameter its real size.
struct Operands {};

namespace cutfuse_gemm {

__device__ __forceinline__ void wire(Operands const& operands, unsigned shared) {
#if CUTFUSE_ARRAY
  asm volatile("mov.b64 wire_operands, %0;" ::"l"(&operands));
#endif
  asm volatile("mov.b32 wire_shared, %0;" ::"r"(shared));
}

__device__ __forceinline__ void wire(Tile tile) {
  asm volatile("mov.b32 wire_row, %0;" ::"r"(tile.row));
  asm volatile("mov.b32 wire_column, %0;" ::"r"(tile.column));
  asm volatile("mov.b32 wire_batch, %0;" ::"r"(tile.batch));
  asm volatile("mov.b32 wire_row_end, %0;" ::"r"(tile.row_end));
  asm volatile("mov.b32 wire_number, %0;" ::"r"(tile.number));
}

template <int Index>
__device__ __forceinline__ void wire_accumulator(float value) {
  asm volatile("mov.b32 wire_acc%0, %1;" ::"n"(Index), "f"(value));
}

template <int Index>
__device__ __forceinline__ void wire_accumulator(int value) {
  asm volatile("mov.b32 wire_acc%0, %1;" ::"n"(Index), "r"(value));
}

// By halves, since a register's name must be a constant and NVRTC limits the depth of templates.
template <int First, int Count, class Accumulator>
__device__ __forceinline__ void wire_accumulators(Accumulator const* acc) {
  if constexpr (Count == 1) {
    wire_accumulator<First>(acc[First]);
  } else {
    wire_accumulators<First, Count / 2>(acc);
    wire_accumulators<First + Count / 2, Count - Count / 2>(acc);
  }
}

}  // namespace cutfuse_gemm

__device__ __forceinline__ void visitor_start(Operands const& operands, unsigned shared) {
  cutfuse_gemm::wire(operands, shared);
  asm volatile("// socket start" ::: "memory");
}

__device__ __forceinline__ void visitor_load(Operands const& operands, Tile tile, unsigned shared) {
  cutfuse_gemm::wire(operands, shared);
  cutfuse_gemm::wire(tile);
  asm volatile("// socket load" ::: "memory");
}

template <class Accumulator, int Count>
__device__ __forceinline__ void visitor_store(Operands const& operands, Tile tile, unsigned shared,
                                              int thread, Accumulator const (&acc)[Count]) {
  cutfuse_gemm::wire(operands, shared);
  cutfuse_gemm::wire(tile);
  cutfuse_gemm::wire_accumulators<0, Count>(acc);
  asm volatile("mov.b32 wire_thread, %0;" ::"r"(thread));
  asm volatile("// socket store" ::: "memory");
}

__device__ __forceinline__ void visitor_tail(Operands const& operands, unsigned shared,
                                             int thread) {
  cutfuse_gemm::wire(operands, shared);
  asm volatile("mov.b32 wire_thread, %0;" ::"r"(thread));
  asm volatile("// socket tail" ::: "memory");
}
