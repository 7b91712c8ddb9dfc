#include "src_cpu/norm/sweep.h"

namespace dlops::cpu {
namespace {

constexpr i64 kTileElements = 8 << 10;
constexpr i64 kMaxTileChannels = 512;
// Enough to pay for the work on each channel, and to read channels-first memory in long runs.
constexpr i64 kMinTilePixels = 64;
constexpr i64 kMinTaskElements = 32 << 10;
constexpr i64 kMaxTaskTiles = 32;
constexpr i64 kEnoughTasks = 128;

constexpr std::array kPixelAxes{kW, kH, kD, kN};  // innermost first

// Rows follow x's memory, unless they would be too short for a vector.
bool wants_channels_inner(const View& x) {
  if (x.shape[kC] < 8) return false;
  return std::abs(x.stride[kC]) == 1 || x.pixels() < 16;
}

}  // namespace

Sweep::Sweep(const Kernels& kernels, const View& x, Unit unit)
    : kernels_(&kernels), unit_(unit), channels_inner_(wants_channels_inner(oriented(x))) {
  const Extents shape = oriented(x).shape;
  const auto grow = [&](Extents& box, int axis, i64 elements) {
    if (axis == kN && (unit == Unit::sample || unit == Unit::frame)) return;
    box[axis] *= even_piece(ceil_div(shape[axis], box[axis]), elements / product(box));
    box[axis] = std::min(box[axis], shape[axis]);
  };

  if (unit == Unit::pixel) {
    tile_[kC] = shape[kC];
  } else if (channels_inner_) {
    tile_[kC] = std::min(shape[kC], kMaxTileChannels);
  }
  const i64 counted_channels = channels_inner_ ? std::min(tile_[kC], kMaxTileChannels) : tile_[kC];
  const i64 elements = std::max(kTileElements, counted_channels * kMinTilePixels);
  for (const int axis : {kW, kH, kD, kC, kN}) grow(tile_, axis, elements);

  tasks_ = {shape, tile_};
  const i64 task_elements = std::min(std::max(x.elements() / kEnoughTasks, kMinTaskElements),
                                     kMaxTaskTiles * product(tile_));
  for (const int axis : kPixelAxes) grow(tasks_.tile, axis, task_elements);
}

Work Sweep::work(const MemoryLayout& memory) const {
  constexpr double kVectorCycles = 8;
  return {tasks_.count(), kVectorCycles * product(tasks_.shape), memory.bytes()};
}

Sheet Sweep::by_channel(const Box& tile) const {
  const i64 channels = tile.shape[kC];
  const i64 pixels = tile.shape[kN] * tile.shape[kD] * tile.shape[kH] * tile.shape[kW];
  return channels_inner_ ? Sheet{pixels, channels, true} : Sheet{channels, pixels, false};
}

Sheet Sweep::by_pixel(const Box& tile) const {
  Sheet sheet = by_channel(tile);
  sheet.by_column = !sheet.by_column;
  return sheet;
}

Block Sweep::block_of(Matrix matrix, const Box& tile) const {
  Extents stride{};
  stride[kC] = channels_inner_ ? 1 : matrix.row_stride;
  i64 step = channels_inner_ ? matrix.row_stride : 1;
  for (const int axis : kPixelAxes) {
    stride[axis] = step;
    step *= tile.shape[axis];
  }
  return {matrix.data, stride};
}

Matrix Sweep::target(const RunContext& context, const View& image, const Box& tile,
                     float* buffer) const {
  const Block block = block_of(context, image, tile);
  Matrix in_place{static_cast<float*>(block.data), channels_inner_ ? 0 : block.stride[kC]};
  for (const int axis : kPixelAxes) {
    if (channels_inner_ && in_place.row_stride == 0 && tile.shape[axis] > 1) {
      in_place.row_stride = block.stride[axis];
    }
  }
  bool fits = image.dtype == DType::f32;
  const Extents needed = block_of(in_place, tile).stride;
  for (int axis = 0; axis < kAxes; ++axis) {
    fits = fits && (tile.shape[axis] == 1 || block.stride[axis] == needed[axis]);
  }
  return fits ? in_place : dense(tile, buffer);
}

Matrix Sweep::load(const RunContext& context, const View& image, const Box& tile,
                   float* buffer) const {
  if (!image) return {};
  const Matrix values = target(context, image, tile, buffer);
  if (values.data == buffer) {
    copy_block(*kernels_, block_of(context, image, tile), block_of(values, tile), tile.shape);
  }
  return values;
}

void Sweep::commit(const RunContext& context, const View& image, const Box& tile,
                   Matrix values) const {
  const Block to = block_of(context, image, tile);
  if (values.data != to.data) copy_block(*kernels_, block_of(values, tile), to, tile.shape);
}

}  // namespace dlops::cpu
