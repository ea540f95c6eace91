// The tiles of an Array launch: products of any sizes, each with an entry in a table in global
// memory that holds its Item and then its visitor's Operands.
#pragma once

namespace cutfuse_gemm {

struct Item {
  Sources sources;
  int tiles_m, tiles_n;  // tiles_n counts clusters
  int k_tiles;
};

struct Tiles {
  unsigned const* firsts;  // each item's first tile index, and then the number of tiles
  char const* items;
  char const* operands;
  int entry_bytes, item_count, band;
  static constexpr int k_tiles = 0;  // Each item has its own.

  struct Position {};

  __device__ Item const& item(int entry) const {
    return *reinterpret_cast<Item const*>(items + size_t(entry) * entry_bytes);
  }
  __device__ Sources const& sources_of(Work const& work) const { return item(work.entry).sources; }
  __device__ Operands const& operands_of(Work const& work, Operands const&) const {
    return *reinterpret_cast<Operands const*>(operands + size_t(work.entry) * entry_bytes);
  }
  __device__ static int batch_of(Work const&) { return 0; }

  __device__ Work find(Position&, unsigned index) const {
    if (index >= firsts[item_count]) return {};
    int entry = 0;
#pragma unroll 1
    for (int end = item_count; end - entry > 1;) {
      int middle = (entry + end) / 2;
      bool later = firsts[middle] <= index;
      entry = later ? middle : entry;
      end = later ? end : middle;
    }
    Item const& found = item(entry);
    TileIndex tile = walk(index - firsts[entry], found.tiles_m, found.tiles_n, band);
    int column = (tile.n * cluster_n + blockIdx.y) * tile_columns;
    return {tile.m * tile_rows, column, 0, entry, 0, 0, found.k_tiles};
  }
};

CUTFUSE_EXPORT(Item, sizeof(Item))
CUTFUSE_FIELD(Item, sources)
CUTFUSE_FIELD(Item, tiles_m)
CUTFUSE_FIELD(Item, tiles_n)
CUTFUSE_FIELD(Item, k_tiles)
CUTFUSE_FIELD(Tiles, firsts)
CUTFUSE_FIELD(Tiles, items)
CUTFUSE_FIELD(Tiles, operands)
CUTFUSE_FIELD(Tiles, entry_bytes)
CUTFUSE_FIELD(Tiles, item_count)
CUTFUSE_FIELD(Tiles, band)

}  // namespace cutfuse_gemm
