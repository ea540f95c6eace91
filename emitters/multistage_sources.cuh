// How a multistage GEMM's operands reach shared memory. CUTLASS's cp.async mainloop decides when
// each 16-byte vector is copied and where to; a Reader says where from. That adds pairs, groups
// and a K of any length, none of which a CuTe layout with CUTLASS's predicates can describe.
#pragma once

namespace cutfuse_gemm {

// Strides count bytes. `stride` is that of the axis which is not contiguous.
struct Matrix {
  char const* base;
  long long stride, run_stride, batch_stride;
  // With e = batch / repeat, a nested batch's entry is e % batch_run of run e / batch_run.
  long long batch_run_stride;
  unsigned repeat, batch_run;

  __device__ long long offset_of(int batch) const {
    if constexpr (!nested_batch) return batch * batch_stride;
    unsigned entry = batch / repeat;
    return entry % batch_run * batch_stride + entry / batch_run * batch_run_stride;
  }
};

struct Sources {
  Matrix matrices[2 + paired_a + paired_b];  // A's, then B's: a paired operand has two
  int rows, columns, k;
  int run;  // Index j of a pair is element j % run of run j / run.
};

CUTFUSE_EXPORT(Matrix, sizeof(Matrix))
CUTFUSE_FIELD(Matrix, base)
CUTFUSE_FIELD(Matrix, stride)
CUTFUSE_FIELD(Matrix, run_stride)
CUTFUSE_FIELD(Matrix, batch_stride)
CUTFUSE_FIELD(Matrix, batch_run_stride)
CUTFUSE_FIELD(Matrix, repeat)
CUTFUSE_FIELD(Matrix, batch_run)
CUTFUSE_FIELD(Sources, matrices)
CUTFUSE_FIELD(Sources, rows)
CUTFUSE_FIELD(Sources, columns)
CUTFUSE_FIELD(Sources, k)
CUTFUSE_FIELD(Sources, run)

template <class Element, int First, int Rows, bool KMajor, bool Paired>
struct Reader {
  static constexpr int size = sizeof(Element), vector = 16 / size;

  // A tile, and its place in the operand.
  Matrix first, second;
  int run, origin, extent, k_begin, k_end;

  __device__ Reader(Sources const& sources, Work const& work, int origin, int extent)
      : first(sources.matrices[First]),
        second(sources.matrices[First + Paired]),
        run(sources.run),
        origin(origin),
        extent(extent),
        k_begin(work.first_k_tile * tile_k),
        k_end(work.batch < 0 ? 0 : min(sources.k, k_begin + work.k_tiles * tile_k)) {
    first.base += first.offset_of(max(work.batch, 0));
    second.base += second.offset_of(max(work.batch, 0));
  }

  // Copies the vector at (row, k) of a K tile. What lies past the end of K becomes zeros.
  __device__ void copy(unsigned row, int k, int k_tile, void* to) const {
    bool is_second = Paired && row >= Rows / 2;
    long long stride = is_second ? second.stride : first.stride;
    int tile_begin = k_begin + k_tile * tile_k;
    char const* tile =
        (is_second ? second.base : first.base) + tile_begin * (KMajor ? size : stride);

    unsigned index = origin + (Paired ? row % (Rows / 2) : row);
    int bytes;
    if constexpr (KMajor) {
      index = min(index, extent - 1);  // Reading the last row again saves a predicate for each.
      bytes = min(max(k_end - k - tile_begin, 0), vector) * size;
    } else {
      bytes = tile_begin < k_end - k ? min(max(extent - int(index), 0), vector) * size : 0;
    }

    // What stays the same from one K tile to the next is counted in vectors, and multiplied out
    // inside the asm, so that it holds one register rather than two: the MMAs leave few.
    unsigned offset = 0;
    if constexpr (Paired) {
      offset = index / run * unsigned((is_second ? second.run_stride : first.run_stride) >> 4);
      index %= run;
    }
    offset +=
        (KMajor ? index : k) * unsigned(stride >> 4) + (KMajor ? unsigned(k) : index) / vector;
    asm volatile(
        "{ .reg .b64 from; mad.wide.u32 from, %2, 16, %1;\n"
        "cp.async.cg.shared.global.L2::128B [%0], [from], 16, %3; }" ::"r"(
            cute::cast_smem_ptr_to_uint(to)),
        "l"(tile), "r"(offset), "r"(bytes));
  }

  // The vectors of one row of the contiguous axis go to neighbouring threads.
  static constexpr int width = KMajor ? tile_k : cute::min(Rows, 64);
  static constexpr int across = width / vector, down = tile_threads / across;

  static constexpr auto tiled_copy() {
    using namespace cute;
    using Vector = Copy_Atom<UniversalCopy<uint128_t>, Element>;
    if constexpr (KMajor) {
      using Threads = Layout<Shape<Int<down>, Int<across>>, Stride<Int<across>, _1>>;
      return make_tiled_copy(Vector{}, Threads{}, Layout<Shape<_1, Int<vector>>>{});
    } else {
      using Threads = Layout<Shape<Int<across>, Int<down>>>;
      return make_tiled_copy(Vector{}, Threads{}, Layout<Shape<Int<vector>, _1>>{});
    }
  }

  // Swizzled so that ldmatrix's eight rows fall in eight different 16-byte banks.
  static constexpr auto atom() {
    using namespace cute;
    using Mix = Swizzle<log_2(unsigned(across)), log_2(unsigned(vector)), 3>;
    if constexpr (KMajor) {
      return composition(Mix{}, Layout<Shape<_8, Int<width>>, Stride<Int<width>, _1>>{});
    } else {
      return composition(Mix{}, Layout<Shape<Int<width>, _8>>{});
    }
  }

  using ToRegisters =
      cute::Copy_Atom<cute::conditional_t<KMajor, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>,
                      Element>;
};

using ReaderA = Reader<ElementA, 0, tile_m, a_k_major, paired_a>;
using ReaderB = Reader<ElementB, 1 + paired_a, tile_n, b_k_major, paired_b>;

// The mainloop's "global memory" is a tensor of these: coordinates, with their Reader.
template <class Source>
struct Cursor {
  using value_type = Cursor;
  using element_type = Cursor;
  using reference = Cursor;

  Source const* reader;
  int row, k, k_tile;

  template <class Offset>
  __device__ Cursor operator+(Offset const& offset) const {
    auto moved = cute::make_arithmetic_tuple(row, k, k_tile) + offset;
    return {reader, cute::get<0>(moved), cute::get<1>(moved), cute::get<2>(moved)};
  }
  template <class Offset>
  __device__ Cursor operator[](Offset const& offset) const {
    return *this + offset;
  }
  __device__ Cursor operator*() const { return *this; }
};

template <int Rows, class Source>
__device__ auto cursors(Source const& reader, int k_tiles) {
  using namespace cute;
  auto shape = make_shape(Int<Rows>{}, Int<tile_k>{}, k_tiles);
  auto stride = make_stride(E<0>{}, E<1>{}, E<2>{});
  return make_tensor(Cursor<Source>{&reader, 0, 0, 0}, make_layout(shape, stride));
}

template <class Source>
struct ReaderCopy : decltype(Source::tiled_copy()){};

// The mainloop finds this by argument-dependent lookup. Its predicates only repeat the Reader's.
template <class Source, class Predicates, class FromEngine, class FromLayout, class ToEngine,
          class ToLayout>
__device__ void copy_if(ReaderCopy<Source> const&, Predicates const&,
                        cute::Tensor<FromEngine, FromLayout> const& from,
                        cute::Tensor<ToEngine, ToLayout>&& to) {
#pragma unroll
  for (int i = 0; i < cute::size(to); i += Source::vector) {
    Cursor<Source> at = from(i);
    at.reader->copy(at.row, at.k, at.k_tile, &to(i));
  }
}

}  // namespace cutfuse_gemm

template <class Source>
struct cute::is_gmem<cutfuse_gemm::Cursor<Source>> : cute::true_type {};
