#include "planners/hopper/conv_launch.h"

#include "planners/hopper/conv_blocks.h"

namespace dlops::hopper {
namespace {

constexpr double kByGroupCost = 1.001;  // it loses a tie, since neighbouring groups share lines
constexpr double kUncachedCost = 1.2;

OutputView output_view(const View& view, const TileShape& tile) {
  const int unit = tile.persistent() && view.dense_along(kC) ? vector_of(tile.dtype) : 1;
  const auto stride = [&](int axis) { return static_cast<int>(view.stride[axis] / unit); };
  return {nullptr, stride(kN), stride(kG), {stride(kD), stride(kH), stride(kW)}};
}

int aligned_channels(const View& view, int most) {
  while (view && most > 1 && !view.vectors_along(kC, most * size_of(view.dtype))) most /= 2;
  return most;
}

// Of a product in groups. With those innermost, the weights and frames of all of them pass through
// the cache between two uses.
double bytes_read_again(const ConvForward& conv, i64 pixel_tiles, const Device& device) {
  if (conv.x.shape[kG] == 1 || conv.weight.pixels() != conv.weight.shape[kD]) return 0;
  const auto again = [&](double between, double uses, double bytes) {
    return 2 * between > device.cache_bytes ? std::max(uses - 1, 0.) * bytes : 0;
  };
  const double frame = 1. * conv.x.bytes() / conv.x.shape[kN] / conv.x.shape[kD];
  return again(conv.weight.bytes(), pixel_tiles, conv.weight.bytes()) +
         again(frame * conv.weight.shape[kD], conv.weight.shape[kD], conv.x.bytes());
}

MapSpec weight_map(const Device& device, View weight, const TileShape& tile, ConvArgs& args,
                   Phase& phase) {
  for (int spatial = 0; spatial < 3; ++spatial) {
    const int axis = kD + spatial;
    phase.flipped[spatial] = weight.stride[axis] < 0;
    if (phase.flipped[spatial]) {
      weight = weight.slice(axis, weight.shape[axis] - 1, weight.shape[axis], -1);
    }
  }
  const int inner = tile.transposed ? kK : kC, outer = kK + kC - inner;
  const std::array<i64, 2> steps = *group_steps(weight, inner);
  std::ranges::copy(steps, args.weight_group_step);
  const auto along = [&](int axis, i64 group_step = 0) {
    return std::pair{weight.shape[axis] + (weight.shape[kG] - 1) * group_step, weight.stride[axis]};
  };
  return MapSpec::boxes(
      device, weight,
      {along(inner, steps[0]), along(outer, steps[1]), along(kW), along(kH), along(kD)},
      tile.box_channels);
}

void add_half_rows(ConvLaunch& launch) {
  ConvLaunch::PhaseMemory halves = launch.phases.front();
  halves.x->narrow_rows(kRowBytes / 2);
  halves.weight->narrow_rows(kRowBytes / 2);
  launch.phases.push_back(halves);
  launch.args.ends_in_half_rows = true;
}

std::optional<ConvLaunch> plan_launch(std::span<const ConvForward> convs, bool reuse_rows,
                                      const TileShape& tile, const Device& device) {
  ConvLaunch launch;
  ConvArgs& args = launch.args;
  const ConvForward& common = convs.front();
  launch.bias = common.bias;
  launch.residual = common.residual;
  launch.memory_bytes = common.x.bytes() + common.weight.bytes() +
                        (common.residual ? tile.rows() * common.out.bytes() : 0);
  args.activation = common.activation;
  args.residual = output_view(common.residual, tile);
  args.aligned_channels = aligned_channels(common.residual, 4);
  args.plane_stride = common.out.dense_along(kC) ? 0 : common.out.stride[kC];
  args.low_weight_row = common.out.shape[kC];
  args.in_channels = common.x.shape[kC];
  args.out_channels = common.out.shape[kC];
  args.channel_tiles = Divisor::of(ceil_div(args.out_channels, tile.channels));
  const i64 groups = common.out.shape[kG];

  const int row_bytes = tile.loaded_row_bytes(args.in_channels);
  const int weight_row_bytes = tile.transposed ? kRowBytes : row_bytes;
  args.weight_load_bytes = tile.weight_stage_bytes() / kRowBytes * weight_row_bytes;

  i64 tiles = 0;
  double read_again = 0;
  for (const ConvForward& conv : convs) {
    const bool has_taps = conv.weight.elements() > 0;
    const bool reuse = reuse_rows && has_taps && conv.weight.shape[kW] > 1;
    const auto walk = plan_walk(conv.x, conv.weight, conv.out, conv.geometry, reuse);
    if (!walk) return {};
    Phase& phase = args.phase[launch.phases.size()];
    phase.walk = walk->walk;
    if (has_taps) phase.filter = walk->filter;
    phase.input_depth = conv.x.shape[kD];
    phase.out_width = conv.out.shape[kW];
    phase.pixels = walk->pixels;
    phase.taps_per_load = reuse ? phase.filter.taps[2] : 1;
    phase.load_bytes = (tile.pixels + walk->halo) * row_bytes;
    launch.longest_load = std::max(launch.longest_load, tile.pixels + walk->halo);
    phase.out = output_view(conv.out, tile);
    args.aligned_channels = aligned_channels(conv.out, args.aligned_channels);
    const i64 pixel_tiles = ceil_div(walk->pixels, tile.pixels * tile.cluster);
    args.next_tiles = Divisor::of(tile.by_group ? pixel_tiles : groups);
    if (!tile.by_group) read_again += bytes_read_again(conv, pixel_tiles, device);
    tiles += pixel_tiles * args.channel_tiles.value * groups;
    if (tiles > 0x7fffffff) return {};
    phase.end_tile = tiles;

    ConvLaunch::PhaseMemory& memory = launch.phases.emplace_back();
    memory.out = conv.out.buffer;
    launch.memory_bytes += tile.rows() * conv.out.bytes();
    if (!has_taps) continue;
    memory.x = MapSpec::im2col(device, conv.x, phase.walk, tile.pixels + walk->halo);
    // A pointwise layer is bound by memory, and gains 2% from longer reads. Others lose.
    if (conv.weight.pixels() == 1 && args.in_channels % (2 * tile.row_channels()) == 0)
      memory.x->fetch_ahead();
    memory.weight = weight_map(device, conv.weight, tile, args, phase);
    memory.x->narrow_rows(row_bytes);
    memory.weight->narrow_rows(weight_row_bytes);
    if (tile.dtype == DType::f32 && tile.weight_parts == 1) {
      memory.x->round_to_tf32();
      memory.weight->round_to_tf32();
    }
    if (!memory.x->encodable() || !memory.weight->encodable()) return {};
  }
  args.tiles = tiles;
  const auto arrange = tile.persistent() ? arrange_persistent_blocks : arrange_tile_blocks;
  if (!arrange(convs, tile, device, launch)) return {};
  if (tile.ends_in_half_rows(args.in_channels) && launch.phases.front().x) add_half_rows(launch);
  launch.memory_bytes += read_again;
  launch.cycles *= tile.by_group ? kByGroupCost : read_again > 0 ? kUncachedCost : 1;
  return launch;
}

}  // namespace

TileShape::TileShape(const Instance& instance, DType element)
    : dtype(element),
      channels(instance.knob("tile_channels")),
      pixels(instance.knob("tile_pixels")),
      box_channels(instance.knob("box_channels")),
      cluster(instance.knob("cluster")),
      weight_parts(instance.knob("weight_parts")),
      planes(instance.knob("planes")),
      stages(instance.knob("stages")),
      resident(persistent() ? 1 : instance.knob("blocks")),
      transposed(instance.knob("transposed")),
      emits_stats(instance.knob("emits_stats")),
      by_group(instance.knob("by_group")),
      half_rows(instance.knob("half_rows")) {}

std::optional<std::array<i64, 2>> group_steps(const View& weight, int inner) {
  const int outer = kK + kC - inner;
  if (weight.shape[kG] == 1) return {{0, 0}};
  if (weight.stride[kG] == weight.shape[inner]) return {{weight.shape[inner], 0}};
  if (weight.stride[kG] == weight.shape[outer] * weight.stride[outer])
    return {{0, weight.shape[outer]}};
  return {};
}

// The blocks of a cluster have the same channels.
MergeMomentsArgs moments_layout(const Builder& builder, const View& out, i64 blocks) {
  const TileShape tile(builder.instance(), out.dtype);
  const u32 channel_tiles = ceil_div(out.shape[kC], tile.channels);
  return {.rows = static_cast<u32>(blocks / channel_tiles),
          .channel_tiles = channel_tiles,
          .block_rows = Divisor::of(tile.cluster),
          .tile_quads = Divisor::of(kTileQuads)};
}

std::optional<ConvLaunch> plan_conv_launch(std::span<const ConvForward> phases,
                                           const Builder& builder) {
  const TileShape tile(builder.instance(), phases.front().x.dtype);
  const std::optional<ConvLaunch> plain = plan_launch(phases, false, tile, builder.device());
  if (!tile.persistent() || phases.front().weight.shape[kW] <= 1) return plain;
  const std::optional<ConvLaunch> reusing = plan_launch(phases, true, tile, builder.device());
  return !plain || (reusing && reusing->cycles < plain->cycles) ? reusing : plain;
}

}  // namespace dlops::hopper
