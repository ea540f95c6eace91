"""A hand-written visitor that stores the raw sums, to test a GEMM on its own."""

import struct

from cutlass_fuse.launch import Block

_SOURCE = """
struct Operands {
  Sum* out;  // (batch, half, row, column), as the tensor cores see them
  int rows, columns;
};

__device__ __forceinline__ void visitor_start(Operands const&, unsigned) {}
__device__ __forceinline__ void visitor_load(Operands const&, Tile, unsigned) {}
__device__ __forceinline__ void visitor_tail(Operands const&, unsigned, int) {}

__device__ __forceinline__ void visitor_store(Operands const& p, Tile tile, unsigned, int thread,
                                              Sum const (&acc)[COUNT]) {
  int rows = GROUPED ? min(tile.row_end, p.rows) : p.rows;
  Sum* out = p.out + (long long)tile.batch * HALVES * p.rows * p.columns;
#pragma unroll
  for (int index = 0; index < COUNT; ++index) {
    int block = index / (TILE_N / 2), i = index % (TILE_N / 2);
    int row = 64 * block * GROUPS + 8 * (i / 2 % 2), column = 8 * (i / 4) + i % 2;
    int half = row / TILE_ROWS + column / TILE_COLUMNS;
    row = tile.row + row % TILE_ROWS + thread / 32 * 16 + thread % 32 / 4;
    column = tile.column + column % TILE_COLUMNS + thread % 4 * 2;
    if (row < rows && column < p.columns) {
      out[(half * p.rows + row) * p.columns + column] = acc[index];
    }
  }
}
"""


def source(template):
    words = {
        "Sum": "int" if template.accumulator_dtype.kind == "int" else "float",
        "COUNT": template.accumulator_count,
        "GROUPED": int(template.grouped),
        "GROUPS": template.groups,
        "HALVES": 1 + template.paired,
        "TILE_N": template.tile_n,
        "TILE_ROWS": template.tile_rows,
        "TILE_COLUMNS": template.tile_columns,
    }
    text = _SOURCE
    for word, value in words.items():
        text = text.replace(word, str(value))
    return text


def operands(out, rows, columns):
    """The visitor's parameter, for the Pointer `out`."""
    return Block(struct.pack("<8xii", rows, columns), ((0, out),))
