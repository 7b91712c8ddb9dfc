#include "planners/norm/walk.h"

#include <bit>
#include <limits>

#include "planners/threshold.h"

namespace dlops::norm {
namespace {

constexpr i64 kMaxIndex = (i64{1} << 31) - 1;
constexpr i64 kMaxGridRow = i64{1} << 20;
constexpr i64 kMaxSerialPositions = 512;  // that one thread adds up: bounds the rounding error
constexpr double kBlockSeconds = 1e-6;    // to start a block and to finish it
constexpr i64 kAdjacentRows = 16;         // the fewest whose single elements fill a memory sector
constexpr i64 kLongBlockSteps = 8;        // enough to hide its set-up
constexpr i64 kSmallImagePositions = 8;   // for each thread of a full device
constexpr i64 kAdjacentColumns = 4;       // the fewest whose vectors fill two sectors
constexpr int kImageAxes[] = {kN, kD, kH, kW};

i64 vector_elements(const View& view) { return kVectorBytes / size_of(view.dtype); }

void swap_axes(std::vector<View>& views, int a, int b) {
  for (View& view : views) view = view.swapped(a, b);
}

// Makes `outer` a part of `inner`, if it continues it in every view.
bool join(std::vector<View>& views, int outer, int inner) {
  const Extents shape = views.front().shape;
  if (shape[outer] == 1) return true;
  if (shape[inner] == 1) return swap_axes(views, outer, inner), true;
  const auto continues = [&](const View& view) {
    return !view || view.stride[outer] == view.stride[inner] * shape[inner];
  };
  if (shape[outer] * shape[inner] > threshold(kMaxIndex) ||
      !std::ranges::all_of(views, continues)) {
    return false;
  }
  for (View& view : views) {
    view.shape[inner] *= view.shape[outer];
    view.shape[outer] = 1;
    view.stride[outer] = 0;
  }
  return true;
}

// Gathers the axes from kImageAxes[first] on at the inner end, longest stride outermost.
void fold(std::vector<View>& views, int first) {
  const auto stride = [&](int slot) { return std::abs(views.front().stride[kImageAxes[slot]]); };
  for (int sorted = first + 1; sorted < 4; ++sorted) {
    for (int slot = sorted; slot > first && stride(slot - 1) < stride(slot); --slot) {
      swap_axes(views, kImageAxes[slot - 1], kImageAxes[slot]);
    }
  }
  for (int inner = 3, outer = 2; outer >= first; --outer) {
    if (join(views, kImageAxes[outer], kImageAxes[inner])) continue;
    swap_axes(views, kImageAxes[outer], kImageAxes[--inner]);
  }
  const Extents& shape = views.front().shape;
  if (shape[kH] * shape[kW] > threshold(kMaxIndex) && first <= 1 && shape[kD] == 1)
    swap_axes(views, kD, kH);
}

const View* first_unfit(const std::vector<View>& views, Access access) {
  if (access == Access::strided) return nullptr;
  for (const View& view : views) {
    if (!view || (access == Access::transposing && &view != &views.back())) continue;
    if (!view.vectors_along(access == Access::pixels ? kW : kC)) return &view;
  }
  return nullptr;
}

void require_fit(const std::vector<View>& views, Access access) {
  if (const View* unfit = first_unfit(views, access)) {
    decline("the ", access == Access::pixels ? "rows" : "channels", " of ", unfit->name,
            " are not dense, aligned multiples of ", kVectorBytes, " bytes");
  }
}

// A channels-first batch is also a matrix with a row for each sample, and a column for each pixel
// of each channel. That gives whole vectors to planes such as 7x7.
bool walk_planes_as_channels(Images& images) {
  std::vector<View> views = images.views;
  const i64 channels = views.front().shape[kC];
  if (!join(views, kC, kW)) return false;
  swap_axes(views, kC, kW);
  fold(views, 0);
  if (first_unfit(views, Access::channels)) return false;
  images.plane = views.front().shape[kC] / channels;
  images.views = std::move(views);
  return true;
}

// The step between neighbours along the innermost axis beside the channels.
i64 pixel_stride(const View& view) {
  i64 least = std::numeric_limits<i64>::max();
  for (const int axis : kImageAxes) {
    if (view.stride[axis] != 0) least = std::min(least, std::abs(view.stride[axis]));
  }
  return least;
}

bool channels_are_inner(const View& view) {
  return view.shape[kC] > 1 && std::abs(view.stride[kC]) < pixel_stride(view);
}

// Whether threads that are neighbours in one image are far apart in the other.
bool crossed(const View& image, const View& other) {
  return image && image.reach() > 0 && channels_are_inner(image) != channels_are_inner(other);
}

// The share of the memory's bandwidth that a pass reaches.
double efficiency(const Images& images, Access access) {
  if (access == Access::transposing) return 0.55;
  if (access != Access::strided) return 1;
  const auto is_crossed = [&](const View& view) { return crossed(view, images.views.back()); };
  return std::ranges::any_of(images.views, is_crossed) ? 0.15 : 0.5;
}

// A pass's images in the units of an instance's threads.
struct Work {
  i64 threads, unroll;
  i64 slots;  // blocks that the device holds
  i64 owned;  // channels of one column
  i64 columns, width, positions;
  i64 slices;  // without the frames of padding, which are soon written
  bool rows_adjacent;

  Work(const Builder& builder, const Images& images, const char* unroll_knob = "unroll") {
    const Instance& instance = builder.instance();
    const Access access = access_of(builder);
    const Extents& shape = images.shape();
    const i64 elements = instance.knob("elements");
    threads = instance.knob("threads");
    unroll = instance.knob(unroll_knob);
    slots = i64{builder.device().compute_units} * instance.knob("blocks");
    owned = access == Access::pixels ? 1 : elements;
    columns = ceil_div(shape[kC], owned);
    width = shape[kW] / (elements / owned);
    positions = shape[kH] * width;
    slices = images.views.front().shape[kN] * images.views.front().shape[kD];
    rows_adjacent = access == Access::pixels ||
                    (access == Access::strided && !channels_are_inner(images.views.back()));
  }
};

// Cuts the positions into chunks for blocks of a given shape.
Pass divide(const Builder& builder, const Images& images, const Work& work, i64 columns, i64 rows,
            i64 tiles) {
  // One wave of equal blocks has the least set-up. Several even out the compute units' speeds, if
  // the blocks stay long. Where one wave cannot be had, many short ones leave a short tail.
  const i64 all_steps = ceil_div(work.positions, rows * work.unroll), units = work.slices * tiles;
  const i64 waves = std::clamp<i64>(all_steps * units / (work.slots * kLongBlockSteps), 1,
                                    builder.instance().knob("waves"));
  const i64 wanted = units <= work.slots ? work.slots * waves / units
                                         : std::min(ceil_div(8 * work.slots, units),
                                                    ceil_div(all_steps, kLongBlockSteps));
  const i64 steps =
      std::min(ceil_div(all_steps, wanted), ceil_div(kMaxSerialPositions, work.unroll));
  const i64 chunks = ceil_div(all_steps, steps);

  Walk walk{};
  walk.blocks = blocks_of(images.slices() * chunks * tiles);
  walk.tiles = Divisor::of(tiles);
  walk.chunks = Divisor::of(chunks);
  walk.frames = Divisor::of(images.shape()[kD]);
  walk.width = Divisor::of(work.width);
  walk.neighbours = Divisor::of(work.rows_adjacent ? rows : columns);
  walk.columns = columns;
  walk.rows = rows;
  walk.rows_adjacent = work.rows_adjacent;
  walk.channels = counted(images.shape()[kC], "channels");
  walk.positions = counted(work.positions, "pixels in a frame");
  walk.steps = steps;
  walk.slices_per_sample = Divisor::of(images.slices_per_sample);
  const double streaming = builder.device().memory_seconds(images.bytes());
  return {walk, streaming / efficiency(images, access_of(builder)) +
                    kBlockSeconds * static_cast<double>(ceil_div(walk.blocks.count, work.slots))};
}

}  // namespace

double Images::bytes() const {
  double total = 0;
  for (const View& view : views) total += view ? static_cast<double>(view.bytes()) : 0;
  return total;
}

View ordered_like(Builder& builder, const View& input, const View& x) {
  const Access access = access_of(builder);
  if (access == Access::strided || access == Access::transposing || !crossed(input, x))
    return input;
  return builder.repacked(input, channels_are_inner(x) ? kChannelsLast : kChannelsFirst,
                          "its memory order is not that of x");
}

Images arranged(std::vector<View> views, Scope scope, Access access) {
  for (View& view : views) view.shape = views.front().shape;
  fold(views, scope == Scope::frame ? 2 : scope == Scope::sample ? 1 : 0);
  Images images{std::move(views)};
  const bool may_walk_planes = scope == Scope::batch && access == Access::channels;
  if (first_unfit(images.views, access) && !(may_walk_planes && walk_planes_as_channels(images))) {
    require_fit(images.views, access);
  }
  if (scope != Scope::frame) {
    images.slices_per_sample = scope == Scope::sample ? images.shape()[kD] : images.slices();
  }
  return images;
}

Images arranged_with_padding(const View& x, const View& out, const Padding& padding, Scope scope,
                             Access access) {
  if (!padding.any()) return arranged({x, {}, out}, scope, access);
  if (access == Access::pixels && (padding.before[2] != 0 || padding.after[2] != 0)) {
    decline("padding shifts the vectors of a row");
  }
  Images images{{x, View{}, out}, scope == Scope::frame ? 1 : x.shape[kD]};
  require_fit(images.views, access);
  return images;
}

Pass plan_pass(const Builder& builder, const Images& images, const char* unroll_knob) {
  const Work work(builder, images, unroll_knob);
  const i64 max_columns = work.threads / work.owned;
  i64 limit = work.rows_adjacent ? 1 : builder.instance().knob("columns");
  // A small image waits for its partials to be added, and narrower blocks leave fewer of them.
  const i64 per_thread = work.slices * work.positions * work.columns / (work.slots * work.threads);
  if (per_thread < kSmallImagePositions) limit = ceil_div(limit, 2);
  // Wider blocks have fewer rows: each thread then has more positions to spread its set-up over.
  while (2 * limit <= max_columns && limit < work.columns) {
    const i64 rows = work.threads / limit;
    const bool rows_idle = work.positions <= rows * work.unroll / 2;
    const bool brief =
        work.positions < 32 * rows && work.slices * work.columns >= 2 * limit * work.slots;
    if (!rows_idle && !(brief && (!work.rows_adjacent || rows > 32))) break;
    limit *= 2;
  }
  const i64 columns = even_piece(work.columns, std::min(limit, max_columns));
  const i64 rows = work.threads / (work.rows_adjacent ? limit : columns);
  return divide(builder, images, work, columns, rows, ceil_div(work.columns, columns));
}

Pass plan_pixel_pass(const Builder& builder, const Images& images) {
  const Work work(builder, images);
  if (access_of(builder) == Access::strided) {
    const i64 limit = work.rows_adjacent ? ceil_div(work.threads, kAdjacentRows) : work.threads;
    const i64 columns = even_piece(work.columns, limit);
    Pass pass = divide(builder, images, work, columns, work.threads / columns, 1);
    // A whole block then shares each pixel, and waits at barriers for its sums.
    if (!work.rows_adjacent) pass.seconds *= 3;
    return pass;
  }
  // A pixel gets the fewest lanes whose registers hold it.
  const i64 tiles = builder.instance().knob("tiles"), limit = builder.instance().knob("columns");
  if (work.columns > tiles * limit) {
    decline("it holds at most ", tiles * limit * work.owned, " channels");
  }
  const i64 columns = std::bit_ceil<u64>(
      std::max(ceil_div(work.columns, tiles), std::min(work.columns, kAdjacentColumns)));
  Pass pass = divide(builder, images, work, columns, work.threads / columns, 1);
  // An instance for wide pixels has larger tables, and fewer reads under way.
  if (limit > 32) pass.seconds *= 1.5;
  return pass;
}

Access access_of(const Builder& builder) {
  return static_cast<Access>(builder.instance().knob("access"));
}

u32 counted(i64 count, const char* what) {
  if (count > kMaxIndex) {
    decline("it has ", count, " ", what, ", and the limit is ", kMaxIndex);
  }
  return static_cast<u32>(count);
}

Blocks blocks_of(i64 count) {
  return {counted(count, "blocks"), static_cast<u32>(even_piece(count, threshold(kMaxGridRow)))};
}

Grid grid_of(const Blocks& blocks) {
  return {blocks.per_grid_row, ceil_div(blocks.count, blocks.per_grid_row)};
}

Operand operand(const View& image, Access access) {
  const auto bytes = [&](int axis) { return image.stride[axis] * size_of(image.dtype); };
  const i64 pixel = access == Access::pixels ? kVectorBytes : bytes(kW);
  return {nullptr, bytes(kN), bytes(kD), bytes(kH), image ? pixel : 0, bytes(kC)};
}

Border border_of(const View& x, const Padding& padding, Access access) {
  const auto along = [&](int axis, i64 unit = 1) {
    const PadMode mode = padding.mode[axis - kD];
    return PaddedAxis{static_cast<u32>(padding.before[axis - kD]),
                      static_cast<u32>(x.shape[axis] / unit),
                      mode == PadMode::zeros ? -1 : mode == PadMode::reflect};
  };
  return {along(kD), along(kH), along(kW, access == Access::pixels ? vector_elements(x) : 1)};
}

WritableVector writable(const View& vector, const RunContext& context) {
  return {context.address(vector), vector.stride[kC], vector.dtype};
}

void take_history(Builder& builder, const View& history, View& out, Padding& padding) {
  if (!history) return;
  const i64 frames = history.shape[kD];
  builder.delegate(Copy{history, out.slice(kD, 0, frames)});
  out = out.slice(kD, frames, out.shape[kD] - frames);
  padding.before[0] = 0;
}

}  // namespace dlops::norm
