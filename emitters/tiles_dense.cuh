// The tiles of one product, with a batch and with the slices of a parallel split.
#pragma once

namespace cutfuse_gemm {

struct Tiles {
  Sources sources;
  int k_tiles;  // in each slice; the last may run past K, and reads zeros there
  cutlass::FastDivmod slices;
  int tiles_m, tiles_n, band;  // for find()

  struct Position {};

  __device__ Sources const& sources_of(Work const&) const { return sources; }
  __device__ Operands const& operands_of(Work const&, Operands const& own) const { return own; }
  __device__ static int batch_of(Work const& work) { return work.entry; }

  __device__ Work at(int m, int n, int entry) const {
    int batch, slice;
    slices(batch, slice, entry);
    return {m * tile_rows, n * tile_columns, 0, entry, batch, slice * k_tiles, k_tiles};
  }

  __device__ Work find(Position&, unsigned index) const {
    unsigned count = tiles_m * tiles_n;
    TileIndex tile = walk(index % count, tiles_m, tiles_n, band);
    return at(tile.m, tile.n, index / count);
  }
};

CUTFUSE_FIELD(Tiles, sources)
CUTFUSE_FIELD(Tiles, k_tiles)
CUTFUSE_FIELD(Tiles, slices)
CUTFUSE_FIELD(Tiles, tiles_m)
CUTFUSE_FIELD(Tiles, tiles_n)
CUTFUSE_FIELD(Tiles, band)

}  // namespace cutfuse_gemm
