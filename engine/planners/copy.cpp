// Reduces a copy to its fewest axes, and picks the widest accesses that they allow.
#include <bit>

#include "copy/copy_args.h"
#include "planners/threshold.h"
#include "planning/select.h"

namespace dlops {
namespace {

constexpr i64 kElementsPerLaunch = i64{1} << 30;  // the kernels count in 32 bits
constexpr i64 kMaxElements = i64{1} << 40;
constexpr i64 kTileSide = 64, kTilesPerUnit = 4;
constexpr i64 kLongestFlatLineBytes = 512;
constexpr double kShareOfPeakBandwidth = 0.8;

struct Run {
  i64 extent, valid, from_stride, to_stride;  // as in CopyAxis

  bool padded() const { return valid < extent; }
  CopyAxis axis() const {
    return {Divisor::of(extent), static_cast<u32>(valid), from_stride, to_stride};
  }
};

// Cuts `extent` into equal shares of at most `most`, each a multiple of `multiple`.
i64 even_share(i64 extent, i64 most, i64 multiple) {
  return round_up(even_piece(extent, std::max<i64>(most / multiple, 1) * multiple), multiple);
}

// About square if both sides are long enough; otherwise the longer one takes up the room.
void shape_tile(TransposeArgs& args, i64 rows, i64 columns, i64 wanted_elements) {
  using enum TransposeArgs::Access;
  const i64 vector = kVectorBytes / args.element_bytes, word = 4 / args.element_bytes;
  const i64 most = args.loads == elements ? args.kMostSingleLoads * kCopyThreads
                                          : args.kTileBytes / args.element_bytes;
  const i64 room = std::clamp(wanted_elements, kTileSide * kTileSide, most);
  const i64 padded_room = args.kPaddedBytes / args.element_bytes;
  const i64 column_step = args.loads == vectors || args.stores == flat ? vector : 1;
  const i64 row_step = args.stores == vectors || args.loads == flat ? vector : 1;

  if (args.loads == flat) {
    args.pitch = args.tile_columns = columns;
  } else {
    const i64 height = args.stores == flat ? rows : std::min(rows, kTileSide);
    args.tile_columns =
        even_share(columns, std::min(room / height, padded_room / height - 3), column_step);
    args.pitch = (ceil_div(args.tile_columns, word) | 1) * word;  // odd, to spread a column's banks
  }
  const i64 tallest = std::min(room / args.tile_columns, padded_room / args.pitch);
  args.tile_rows = args.stores == flat ? rows : even_share(rows, tallest, row_step);

  const i64 loaded_line = args.tile_columns * (args.loads == flat ? args.tile_rows : 1);
  args.loads_per_row = Divisor::of(loaded_line / (args.loads == elements ? 1 : vector));
  args.stores_per_column = Divisor::of(args.tile_rows / (args.stores == vectors ? vector : 1));
}

class Piece {
 public:
  explicit Piece(const Copy& copy) : from_(copy.from), to_(copy.to) {
    if (!from_) from_ = View{.dtype = to_.dtype, .shape = to_.shape};
    for (int axis = 0; axis < kAxes; ++axis) {
      if (to_.shape[axis] == 1) continue;
      Run run{to_.shape[axis], std::min(from_.shape[axis], to_.shape[axis]),
              from_.stride[axis] * size_of(from_.dtype), to_.stride[axis] * size_of(to_.dtype)};
      if (run.to_stride < 0) reverse(run);
      runs_.push_back(run);
    }
    std::ranges::stable_sort(runs_, {}, &Run::to_stride);
    join_runs();
    if (runs_.empty()) runs_.push_back({1, 1, 0, 0});
    if (!from_ || from_.elements() == 0) runs_[0].valid = 0;
  }

  void plan(Builder& builder) && {
    seconds_ =
        builder.device().memory_seconds(count() * (size_of(from_.dtype) + size_of(to_.dtype))) /
        kShareOfPeakBandwidth;
    const size_t across = fastest_in_source();
    // A short target run is gathered just as well by threads that walk the source.
    const bool turns = across != 0 && from_.dtype == to_.dtype && !is_barely_interleaved() &&
                       (runs_[0].extent * size_of(to_.dtype) > kVectorBytes ||
                        (!stores(runs_[0], kVectorBytes) && stores_flat(across)));
    turns ? plan_transpose(builder, across) : plan_move(builder);
  }

 private:
  i64 count() const {
    i64 product = 1;
    for (const Run& run : runs_) product *= run.extent;
    return product;
  }

  // Walks the axis from its other end on both sides.
  void reverse(Run& run) {
    if (run.padded()) return;
    from_.buffer.offset += (run.extent - 1) * run.from_stride;
    to_.buffer.offset += (run.extent - 1) * run.to_stride;
    run.from_stride = -run.from_stride;
    run.to_stride = -run.to_stride;
  }

  void join_runs() {
    for (size_t outer = 1; outer < runs_.size();) {
      Run &inner = runs_[outer - 1], &next = runs_[outer];
      if (inner.padded() || next.to_stride != inner.extent * inner.to_stride ||
          next.from_stride != inner.extent * inner.from_stride) {
        ++outer;
        continue;
      }
      inner.valid *= next.valid;
      inner.extent *= next.extent;
      runs_.erase(runs_.begin() + outer);
    }
  }

  size_t fastest_in_source() const {
    size_t fastest = 0;
    for (size_t index = 1; index < runs_.size(); ++index) {
      const i64 stride = std::abs(runs_[index].from_stride);
      if (stride != 0 && stride < std::abs(runs_[fastest].from_stride)) fastest = index;
    }
    return fastest;
  }

  // A pixel's channels, from every second or fourth element: too few to fill a tile, and so close
  // that a gather uses the lines that it loads.
  bool is_barely_interleaved() const {
    const i64 gap = std::abs(runs_[0].from_stride);
    return gap <= kVectorBytes / 2 && stores(runs_[0], kVectorBytes) &&
           runs_[0].extent * gap < kTileSide * kTileSide * size_of(to_.dtype);
  }

  bool aligned_but_for(const View& side, i64 Run::* stride, int bytes, const Run* first,
                       const Run* second = nullptr) const {
    return side.slot_alignment >= bytes && side.buffer.offset % bytes == 0 &&
           std::ranges::all_of(runs_, [&](const Run& run) {
             return &run == first || &run == second || run.*stride % bytes == 0;
           });
  }

  // Whether one side of `along` is dense, and can be moved in whole aligned units of `bytes`.
  bool in_units(const View& side, i64 Run::* stride, const Run& along, i64 length,
                int bytes) const {
    const int element = size_of(side.dtype);
    return along.*stride == element && length * element % bytes == 0 &&
           aligned_but_for(side, stride, bytes, &along);
  }
  bool loads(const Run& along, int bytes) const {
    return !from_ || in_units(from_, &Run::from_stride, along, along.valid, bytes);
  }
  bool stores(const Run& along, int bytes) const {
    return in_units(to_, &Run::to_stride, along, along.extent, bytes);
  }

  // Whether whole lines of `inner` follow each other along `outer`, and make whole aligned vectors.
  bool is_flat(const View& side, i64 Run::* stride, const Run& inner, const Run& outer,
               i64 lines) const {
    const int element = size_of(side.dtype);
    if (inner.extent * element > kLongestFlatLineBytes || inner.*stride != element ||
        outer.*stride != inner.extent * element || outer.*stride * lines % kVectorBytes != 0) {
      return false;
    }
    return aligned_but_for(side, stride, kVectorBytes, &inner, &outer);
  }
  bool loads_flat(size_t across) const {
    return !runs_[across].padded() &&
           is_flat(from_, &Run::from_stride, runs_[across], runs_[0], runs_[0].valid);
  }
  bool stores_flat(size_t across) const {
    return is_flat(to_, &Run::to_stride, runs_[0], runs_[across], runs_[across].extent);
  }

  void plan_move(Builder& builder) {
    using enum MoveArgs::Mode;
    MoveArgs args{.from_dtype = from_.dtype, .to_dtype = to_.dtype};
    Run& inner = runs_[0];
    const int element = size_of(to_.dtype);
    int unit = element;
    for (const int wider : {4, kVectorBytes}) {
      if (from_.dtype == to_.dtype && loads(inner, wider) && stores(inner, wider)) unit = wider;
    }
    const bool gathers =
        from_.dtype == to_.dtype && unit < kVectorBytes && stores(inner, kVectorBytes);
    const int few = MoveArgs::kConvertedTogether, from_element = size_of(from_.dtype);
    const bool resizes_few =
        from_element != element && loads(inner, few * from_element) && stores(inner, few * element);
    const int joined = resizes_few ? few : unit / element;
    inner = {inner.extent / joined, inner.valid / joined, inner.from_stride * joined,
             inner.to_stride * joined};
    if (gathers) {
      args.mode = unit == 2 ? gather2 : gather4;
      inner.extent /= kVectorBytes / unit;
    } else if (resizes_few) {
      args.mode = element < from_element ? narrow : widen;
    } else {
      args.mode = from_.dtype != to_.dtype ? convert
                  : unit == 2              ? move2
                  : unit == 4              ? move4
                                           : move16;
    }
    args.items = count();
    for (const Run& run : runs_) args.axes[args.rank++] = run.axis();
    launch(builder, "move", ceil_div(args.items, kCopyThreads * MoveArgs::kItemsPerThread), args);
  }

  // Makes the source's next axis part of the columns, if it continues them in the source.
  size_t extend_columns(size_t across, TransposeArgs& args) {
    Run& columns = runs_[across];
    for (size_t index = 1; index < runs_.size() && !columns.padded(); ++index) {
      Run& next = runs_[index];
      if (index == across || next.from_stride != columns.extent * columns.from_stride) continue;
      args.run_stride = next.to_stride;
      columns.valid *= next.valid;
      columns.extent *= next.extent;
      runs_.erase(runs_.begin() + index);
      return across - (index < across);
    }
    return across;
  }

  void plan_transpose(Builder& builder, size_t across) {
    using enum TransposeArgs::Access;
    TransposeArgs args{};
    args.element_bytes = size_of(to_.dtype);
    if (runs_[across].from_stride < 0) reverse(runs_[across]);
    args.columns_per_run = Divisor::of(runs_[across].extent);
    args.stores = stores(runs_[0], kVectorBytes) ? vectors : stores_flat(across) ? flat : elements;
    if (args.stores != flat) across = extend_columns(across, args);
    const Run &rows = runs_[0], &columns = runs_[across];
    const bool may_be_flat = args.stores != flat && loads_flat(across);
    args.loads = loads(columns, kVectorBytes) ? vectors : may_be_flat ? flat : elements;

    // Smaller tiles let a small tensor fill the device.
    const i64 share = count() / (kTilesPerUnit * builder.device().compute_units);
    shape_tile(args, rows.extent, columns.extent, share);
    args.row_tiles = Divisor::of(ceil_div(rows.extent, args.tile_rows));
    args.column_tiles = Divisor::of(ceil_div(columns.extent, args.tile_columns));
    args.rows = rows.axis();
    args.columns = columns.axis();
    i64 tiles = i64{args.row_tiles.value} * args.column_tiles.value;
    for (size_t index = 1; index < runs_.size(); ++index) {
      if (index == across) continue;
      args.axes[args.rank++] = runs_[index].axis();
      tiles *= runs_[index].extent;
    }
    launch(builder, "transpose", tiles, args);
  }

  template <class Args>
  void launch(Builder& builder, const char* role, i64 blocks, const Args& args) const {
    builder.launch(role, {blocks}, seconds_, args,
                   [from = from_.buffer, to = to_.buffer](Args& bound, const RunContext& context) {
                     bound.from = context.address<const char>(from);
                     bound.to = context.address<char>(to);
                   });
  }

  View from_, to_;
  std::vector<Run> runs_;  // fastest in the target first
  double seconds_ = 0;
};

Copy part_of(const Copy& copy, int axis, i64 start, i64 count) {
  const i64 available = std::min(copy.from.shape[axis] - start, count);
  return {available > 0 ? copy.from.slice(axis, start, available) : View{},
          copy.to.slice(axis, start, count)};
}

Declined plan_copy(const Copy& copy, Builder& builder) {
  const Extents& shape = copy.to.shape;
  if (copy.to.elements() > kMaxElements) return "it copies at most 2^40 elements";
  if (copy.to.elements() <= threshold(kElementsPerLaunch)) {
    if (copy.to.elements() > 0) Piece(copy).plan(builder);
    return kAccepted;
  }
  const int longest = std::ranges::max_element(shape) - shape.begin();
  const i64 half = std::bit_floor<u64>(shape[longest] - 1);  // keeps the second part aligned
  plan_copy(part_of(copy, longest, 0, half), builder);
  return plan_copy(part_of(copy, longest, half, shape[longest] - half), builder);
}

const Planner kCopy("copy", plan_copy);

}  // namespace
}  // namespace dlops
