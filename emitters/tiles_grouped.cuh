// The tiles of a grouped product. Each group's tiles start at its own first row; what they read of
// the next group's rows is multiplied too, and dropped by the visitor.
#pragma once

namespace cutfuse_gemm {

struct Tiles {
  Sources sources;
  int const* offsets;
  int group_count, rows, k_tiles;
  int tiles_n, band;  // tiles_n counts clusters

  // Indices only grow, so the search for a group goes on from where it last stopped.
  struct Position {
    int group = -1;
    int row = 0, row_end = 0;
    unsigned index = 0, index_end = 0;
  };

  __device__ Sources const& sources_of(Work const&) const { return sources; }
  __device__ Operands const& operands_of(Work const&, Operands const& own) const { return own; }
  __device__ static int batch_of(Work const&) { return 0; }

  __device__ Work find(Position& at, unsigned index) const {
#pragma unroll 1
    while (index >= at.index_end) {
      // One more group, of zeros, covers the rows past the last offset.
      if (++at.group > group_count) return {};
      at.row = at.row_end;
      at.row_end = at.group < group_count ? min(max(offsets[at.group], at.row), rows) : rows;
      at.index = at.index_end;
      at.index_end += height(at) * tiles_n;
    }
    TileIndex tile = walk(index - at.index, height(at), tiles_n, band);
    int row = at.row + tile.m * tile_rows;
    int column = (tile.n * cluster_n + blockIdx.y) * tile_columns;
    return {row, column, at.row_end, 0, at.group < group_count ? at.group : -1, 0, k_tiles};
  }

  __device__ static unsigned height(Position const& at) {
    return unsigned(at.row_end - at.row + tile_rows - 1) / tile_rows;
  }
};

CUTFUSE_FIELD(Tiles, sources)
CUTFUSE_FIELD(Tiles, offsets)
CUTFUSE_FIELD(Tiles, group_count)
CUTFUSE_FIELD(Tiles, rows)
CUTFUSE_FIELD(Tiles, k_tiles)
CUTFUSE_FIELD(Tiles, tiles_n)
CUTFUSE_FIELD(Tiles, band)

}  // namespace cutfuse_gemm
