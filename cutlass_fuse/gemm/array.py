"""One launch for a list of products of any sizes. See `emitters/tiles_array.cuh`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cutlass_fuse.errors import FusionError
from cutlass_fuse.gemm.config import TileConfig
from cutlass_fuse.gemm.packing import Packer
from cutlass_fuse.gemm.params import band, launch_of, ragged_grid
from cutlass_fuse.gemm.problem import Product
from cutlass_fuse.gemm.sources import pack_sources
from cutlass_fuse.gemm.target import Target
from cutlass_fuse.gemm.template import GemmTemplate, template_for
from cutlass_fuse.gemm.tiling import MAX_TILES, k_tiles, round_up, tile_counts
from cutlass_fuse.launch import Block, Buffer, Launch, Pointer

_ALIGNMENT = 128  # of tensor maps, under nvcc
_ITEM_BYTES = 512  # room for three tensor maps and the sizes


def _index_bytes(count: int) -> int:
    return round_up(4 * (count + 1), _ALIGNMENT)


def _entry_bytes(operand_bytes: int) -> int:
    return _ITEM_BYTES + round_up(operand_bytes, _ALIGNMENT)


def table_bytes(count: int, operand_bytes: int) -> int:
    """The table of `count` items, with `operand_bytes` in each visitor's block.

    It must start on 128 bytes.
    """
    return _index_bytes(count) + count * _entry_bytes(operand_bytes)


def array_launch(
    template: GemmTemplate,
    layout: Mapping[str, int],
    products: Sequence[Product],
    config: TileConfig,
    target: Target,
    operands: Sequence[Block],
    table: Buffer,
) -> Launch:
    """The items share a template and a visitor, and each has its own block of operands."""
    operand_bytes = max(len(block.data) for block in operands)
    size = table_bytes(len(products), operand_bytes)
    if size > table.nbytes or layout["Item"] > _ITEM_BYTES:
        raise ValueError(f"the table of {len(products)} items does not fit {table.nbytes} bytes")
    first_entry, entry_bytes = _index_bytes(len(products)), _entry_bytes(operand_bytes)
    entries = Packer(layout, bytearray(size))
    total = 0
    for index, (product, block) in enumerate(zip(products, operands, strict=True)):
        if product.batch != 1 or template_for(product, config, target) != template:
            raise ValueError(f"item {index} has a batch, or needs another instantiation")
        start = first_entry + index * entry_bytes
        tiles_m, tiles_n = tile_counts(product, config)
        tiles_n //= config.cluster[1]
        entries.fields(
            "Item", start, tiles_m=tiles_m, tiles_n=tiles_n, k_tiles=k_tiles(product, config)
        )
        pack_sources(entries, start + layout["Item_sources"], template, product)
        entries.embed(start + _ITEM_BYTES, block)
        total += tiles_m * tiles_n
        if total > MAX_TILES:
            raise FusionError("the items make more than 2^30 tiles", hint="pass shorter lists")
        entries.put(4 * (index + 1), total)

    arguments = Packer(layout, bytearray(layout["Arguments"]))
    arguments.fields(
        "Tiles",
        layout["Arguments_tiles"],
        firsts=Pointer(table),
        items=Pointer(table, first_entry),
        operands=Pointer(table, first_entry + _ITEM_BYTES),
        entry_bytes=entry_bytes,
        item_count=len(products),
        band=band(config),
    )
    launch = launch_of(template, ragged_grid(template, total, target), arguments, Block(b""))
    return replace(launch, dependent=False, uploads=((table, entries.block()),))
