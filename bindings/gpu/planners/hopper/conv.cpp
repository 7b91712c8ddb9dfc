// Plans src_hip/hopper/conv.h: forward, and backward-data as its stride phases.
#include <span>

#include "gpu/planners/hopper/cost.h"
#include "gpu/planners/hopper/tensor_map.h"
#include "planning/conv_phases.h"

namespace dlops::hopper {
namespace {

constexpr int kVector = kVectorBytes / sizeof(u16);
// Shorter reductions waste most of each multiply, and the portable kernels serve them better.
constexpr int kLeastChannels = 16;

struct TileShape {
  explicit TileShape(const Instance& instance)
      : channels(instance.knob("tile_channels")),
        pixels(instance.knob("tile_pixels")),
        cluster(instance.knob("cluster")),
        transposed(instance.knob("transposed")) {}

  i64 weight_stage_bytes() const { return channels * kRowBytes; }
  i64 ring_bytes() const { return kTileMemoryBytes - channels * pixels * i64{sizeof(u16)}; }
  int columns() const { return pixels * (channels / kBlockChannels) / 2; }

  int channels, pixels, cluster;
  bool transposed;
};

// One launch, short of its addresses.
struct Launch {
  ConvArgs args{};
  struct PhaseMemory {
    std::optional<MapSpec> x, weight;  // absent if no tap reaches the phase
    Buffer out;
  };
  std::vector<PhaseMemory> phases;
  double cycles = 0;
};

bool storable(const View& image) {
  return image.vectors_along(kC) && image.reach() / kVector < 0x7fffffff;
}

OutputView in_vectors(const View& view) {
  const auto stride = [&](int axis) { return static_cast<int>(view.stride[axis] / kVector); };
  return {nullptr, stride(kN), stride(kG), {stride(kD), stride(kH), stride(kW)}};
}

// A weight as TMA sees it: a matrix for each tap, whose rows are dense along `inner`. Its groups
// must continue the matrix along one of the two axes; this returns the step along each.
std::optional<std::array<i64, 2>> group_steps(const View& weight, int inner) {
  const int outer = kK + kC - inner;
  if (weight.shape[kG] == 1) return {{0, 0}};
  if (weight.stride[kG] == weight.shape[inner]) return {{weight.shape[inner], 0}};
  if (weight.stride[kG] == weight.shape[outer] * weight.stride[outer])
    return {{0, weight.shape[outer]}};
  return {};
}

bool loadable_weight(const View& weight, int inner) {
  for (int axis = 0; axis < kAxes; ++axis) {
    if (weight.shape[axis] > 1 && weight.stride[axis] <= 0) return false;
  }
  return weight.aligned_along(inner) && group_steps(weight, inner);
}

// `inner` is the axis that the instance reads densely. A copy is made only if neither would do.
Declined prepare_weight(View& weight, int inner, Builder& builder) {
  if (loadable_weight(weight, inner)) return kAccepted;
  if (inner != kC || loadable_weight(weight, kK)) {
    return "the weight's memory order suits the instance with the other `transposed`";
  }
  weight =
      builder
          .repacked(weight, kFiltersChannelsLast, "its channels are not dense and aligned", kVector)
          .slice(kC, 0, weight.shape[kC]);
  if (!loadable_weight(weight, kC)) return "each group has a single filter";
  return kAccepted;
}

MapSpec weight_map(const Device& device, View weight, int inner, ConvArgs& args, Phase& phase) {
  for (int spatial = 0; spatial < 3; ++spatial) {
    const int axis = kD + spatial;
    phase.flipped[spatial] = weight.stride[axis] < 0;
    if (phase.flipped[spatial]) {
      weight = weight.slice(axis, weight.shape[axis] - 1, weight.shape[axis], -1);
    }
  }
  const int outer = kK + kC - inner;
  const std::array<i64, 2> steps = *group_steps(weight, inner);
  std::ranges::copy(steps, args.weight_group_step);
  const auto along = [&](int axis, i64 group_step = 0) {
    return std::pair{weight.shape[axis] + (weight.shape[kG] - 1) * group_step, weight.stride[axis]};
  };
  return MapSpec::boxes(
      device, weight.buffer,
      {along(inner, steps[0]), along(outer, steps[1]), along(kW), along(kH), along(kD)});
}

// The depth taps that meet the input, on average over the output's frames.
double mean_depth_taps(const ConvForward& conv) {
  const i64 frames = conv.out.shape[kD], stride = conv.geometry.stride[0];
  double meetings = 0;
  for (i64 tap = 0; tap < conv.weight.shape[kD]; ++tap) {
    const i64 shift = tap * conv.geometry.dilation[0] - conv.geometry.padding.before[0];
    const i64 first = shift < 0 ? ceil_div(-shift, stride) : 0;
    const i64 end = std::min(frames, ceil_div(std::max<i64>(conv.x.shape[kD] - shift, 0), stride));
    meetings += std::max<i64>(end - first, 0);
  }
  return meetings / frames;
}

// Divides the rings' memory so that both look about equally far ahead.
bool size_rings(const TileShape& tile, i64 pixel_stage_bytes, int taps_per_load, ConvArgs& args) {
  args.pixel_stage_bytes = pixel_stage_bytes;
  i64 best = 0;
  for (i64 pixel_stages = 2; pixel_stages <= kMaxStages; ++pixel_stages) {
    const i64 left = tile.ring_bytes() - pixel_stages * pixel_stage_bytes;
    const i64 weight_stages = std::min<i64>(left / tile.weight_stage_bytes(), kMaxStages);
    const i64 lead = std::min((pixel_stages - 1) * taps_per_load, weight_stages - 1);
    if (lead < 1 || lead < best) continue;
    best = lead;
    args.pixel_stages = pixel_stages;
    args.weight_stages = weight_stages;
  }
  return best > 0;
}

double tile_cycles(const TileShape& tile, const ConvForward& conv, const ConvArgs& args,
                   const Phase& phase) {
  constexpr double kIssueCycles = 230, kLoadLatency = 1100;
  const double columns = tile.columns();
  const double bytes = line_overfetch(conv.x) *
                       (1.0 * phase.load_bytes / phase.taps_per_load + tile.weight_stage_bytes() / tile.cluster);
  const double lead = std::min((args.pixel_stages - 1) * phase.taps_per_load, args.weight_stages - 1);
  const double least = std::max(kIssueCycles, kLoadLatency / lead);
  const int half_blocks = ceil_div(args.in_channels, kBlockChannels / 2);
  const double per_tap = half_blocks / 2 * step_cycles(std::max(4 * columns, least), bytes) +
                         half_blocks % 2 * step_cycles(std::max(2 * columns, least), 0.75 * bytes);
  const double taps = mean_depth_taps(conv) * phase.filter.taps[1] * phase.filter.taps[2];
  const double epilogue = 150 + 2 * columns, store = 12 * columns;
  return std::max(taps * per_tap + epilogue, store);
}

std::optional<Launch> plan_launch(std::span<const ConvForward> convs, bool reuse_rows,
                                  const TileShape& tile, const Device& device) {
  Launch launch;
  ConvArgs& args = launch.args;
  const ConvForward& common = convs.front();
  args.activation = common.activation;
  args.residual = in_vectors(common.residual);
  args.in_channels = common.x.shape[kC];
  args.out_channels = common.out.shape[kC];
  args.channel_tiles = Divisor::of(ceil_div(args.out_channels, tile.channels));
  args.groups = Divisor::of(common.out.shape[kG]);

  i64 tiles = 0, largest_load = 0;
  int most_taps_per_load = 1;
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
    phase.load_bytes = (tile.pixels + walk->halo) * kRowBytes;
    phase.out = in_vectors(conv.out);
    tiles += ceil_div(walk->pixels, tile.pixels * tile.cluster) * args.channel_tiles.value *
             args.groups.value;
    if (tiles > 0x7fffffff) return {};
    phase.end_tile = tiles;
    largest_load = std::max<i64>(largest_load, phase.load_bytes);
    most_taps_per_load = std::max(most_taps_per_load, phase.taps_per_load);

    Launch::PhaseMemory& memory = launch.phases.emplace_back();
    memory.out = conv.out.buffer;
    if (!has_taps) continue;
    memory.x = MapSpec::im2col(device, conv.x, phase.walk, tile.pixels + walk->halo);
    memory.weight = weight_map(device, conv.weight, tile.transposed ? kK : kC, args, phase);
    if (!memory.x->encodable() || !memory.weight->encodable()) return {};
  }
  if (!size_rings(tile, round_up(largest_load, 1024), most_taps_per_load,
                  args))
    return {};
  args.tiles = tiles;
  args.clusters = std::min<i64>(tiles, device.compute_units / tile.cluster);

  // The first block has the most to do, as the phases come heaviest first.
  u32 waves = 0;
  for (size_t number = 0; number < convs.size(); ++number) {
    const Phase& phase = args.phase[number];
    const u32 waves_so_far = ceil_div(phase.end_tile, args.clusters);
    launch.cycles += (waves_so_far - waves) * tile_cycles(tile, convs[number], args, phase);
    waves = waves_so_far;
  }
  // Nothing hides the last tile's stores, or the start of a cluster.
  launch.cycles += 20 * tile.columns() + (tile.cluster > 1 ? 4000 : 0);
  launch.cycles *= clock_factor(tiles, waves * (device.compute_units / tile.cluster));
  return launch;
}

Declined launch_phases(std::vector<ConvForward> phases, Builder& builder) {
  const TileShape tile(builder.instance());
  const Device& device = builder.device();
  std::ranges::stable_sort(phases, std::greater{},
                           [](const ConvForward& conv) { return conv.weight.elements(); });
  for (std::span<const ConvForward> left = phases; !left.empty();) {
    const auto convs = left.first(std::min<size_t>(left.size(), builder.instance().knob("phases")));
    left = left.subspan(convs.size());
    std::optional<Launch> best = plan_launch(convs, false, tile, device);
    if (auto reusing = plan_launch(convs, true, tile, device)) {
      if (!best || reusing->cycles < best->cycles) best = std::move(reusing);
    }
    if (!best) return kBeyondTma;

    const ConvForward& common = convs.front();
    double bytes =
        common.x.bytes() + common.weight.bytes() + (common.residual ? common.out.bytes() : 0);
    for (const ConvForward& conv : convs) bytes += conv.out.bytes();
    const double seconds = launch_seconds(device, best->cycles, bytes);
    builder.launch("conv", {i64{best->args.clusters} * tile.cluster}, seconds, best->args,
                   [phases = best->phases, bias = common.bias, residual = common.residual.buffer](
                       ConvArgs& args, const RunContext& context) {
                     args.bias = context.channels(bias);
                     args.residual.data = context.address(residual);
                     Phase* phase = args.phase;
                     for (const Launch::PhaseMemory& memory : phases) {
                       if (memory.x) memory.x->encode(phase->x, context);
                       if (memory.weight) memory.weight->encode(phase->weight, context);
                       (phase++)->out.data = context.address(memory.out);
                     }
                   });
  }
  return kAccepted;
}

// Replaces the views that the kernel cannot use in place, and then launches `phases()`.
template <class Phases>
Declined plan_views(View& x, View& weight, int dense_weight_axis, View& out, Builder& builder,
                    const Phases& phases) {
  if (x.elements() == 0) return "the input is empty";
  if (x.shape[kC] < kLeastChannels) return "it needs at least 16 input channels in a group";
  if (x.shape[kG] > 1 && x.shape[kC] % (kBlockChannels / 2) != 0) {
    return "with groups, it needs a multiple of 32 input channels in each";
  }
  if (out.shape[kC] % kVector != 0) return "it needs a multiple of 8 output channels in a group";
  if (Declined reason = prepare_weight(weight, dense_weight_axis, builder)) return reason;
  const std::optional<View> image = loadable_image(x, builder);
  if (!image) return kUnalignedPixels;
  x = *image;

  const View result = out;
  const bool staged = !out.dense_along(kC);
  if (staged) out = builder.staged(out, kChannelsLast, "its channels are not dense");
  if (!storable(out))
    return "it needs output pixels that start at multiples of 16 bytes, within 32 GB";
  if (Declined reason = launch_phases(phases(), builder)) return reason;
  if (staged) builder.write_back(out, result);
  return kAccepted;
}

Declined plan_forward(const ConvForward& problem, Builder& builder) {
  if (!problem.geometry.padding.only_zeros()) return "TMA pads only with zeros";
  if (problem.history || problem.upsample != Spatial{1, 1, 1})
    return "it takes no history or upsample";
  ConvForward conv = problem;
  if (conv.residual) {
    if (!conv.residual.dense_along(kC)) {
      conv.residual = builder.repacked(conv.residual, kChannelsLast, "its channels are not dense");
    }
    if (!storable(conv.residual))
      return "it needs residual pixels that start at multiples of 16 bytes";
  }
  const bool transposed = builder.instance().knob("transposed");
  return plan_views(conv.x, conv.weight, transposed ? kK : kC, conv.out, builder,
                    [&] { return std::vector{conv}; });
}

Declined plan_backward_data(const ConvBackwardData& problem, Builder& builder) {
  ConvBackwardData conv = problem;
  // The phases swap the weight's K and C.
  const bool transposed = builder.instance().knob("transposed");
  return plan_views(conv.dy, conv.weight, transposed ? kC : kK, conv.dx, builder,
                    [&] { return backward_data_phases(conv); });
}

const Planner kForward("wgmma", plan_forward);
const Planner kBackwardData("wgmma", plan_backward_data);

}  // namespace
}  // namespace dlops::hopper
