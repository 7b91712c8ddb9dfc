// Plans src_hip/conv/hopper/conv.h and tile.h: forward with its statistics, and backward-data as
// its stride phases.
#include "planners/hopper/conv_launch.h"
#include "planners/merge_moments.h"
#include "planning/conv_phases.h"

namespace dlops::hopper {
namespace {

// Shorter reductions waste most of each multiply, and the portable kernels serve them better.
constexpr int kLeastChannels = 8;
// A shorter sum of plain float32 products has a smaller error than one of split products.
constexpr i64 kLeastSplitTerms = 128;
constexpr i64 kMostPhases = 64;

bool storable(const View& image, const TileShape& tile) {
  return tile.persistent() ? image.vectors_along(kC) : image.dense_along(kC);
}

bool stores_planes(const View& out, const TileShape& tile) {
  return tile.persistent() && !tile.emits_stats && out.stride[kW] == 1 && out.stride[kC] > 1 &&
         out.reach() < 0x7fffffff;
}

bool within_reach(const View& image, const TileShape& tile) {
  return image.reach() / (tile.persistent() ? vector_of(image.dtype) : 1) < 0x7fffffff;
}

bool loadable_weight(const View& weight, int inner) {
  for (int axis = 0; axis < kAxes; ++axis) {
    if (weight.shape[axis] > 1 && weight.stride[axis] <= 0) return false;
  }
  return weight.aligned_along(inner) && group_steps(weight, inner);
}

// The high parts of the filters, and after them the low ones.
View split_weight(const View& weight, Builder& builder) {
  const int vector = vector_of(weight.dtype);
  Extents shape = weight.shape;
  shape[kC] = round_up(shape[kC], vector);
  const View packed = View::dense("", {}, weight.dtype, shape, kFiltersChannelsLast);
  if (packed.elements() > 0x7fffffff) decline("it splits weights of up to 2^31 elements");
  shape[kK] *= 2;
  const auto fill = [&](const View& parts) {
    const bool in_place = weight.stride == packed.stride && weight.vectors_along(kC);
    const View dense =
        in_place ? weight
                 : builder.repacked(weight, kFiltersChannelsLast, "packed to be split", vector);
    const SplitWeightArgs args{.vectors = static_cast<u32>(packed.elements() / vector)};
    builder.launch("split", {ceil_div(args.vectors, args.kThreads)},
                   traffic_seconds(builder.device(), 3. * packed.bytes()), args,
                   [=](SplitWeightArgs& bound, const RunContext& context) {
                     bound.weight = context.address<float>(dense);
                     bound.parts = context.address<float>(parts);
                   });
  };
  return builder.derive({weight}, "weight", weight.dtype, shape, kFiltersChannelsLast, fill)
      .slice(kC, 0, weight.shape[kC]);
}

// `weight` has the written channels along K. A 16-bit one is copied only if neither order would do.
View prepared_weight(const View& weight, const TileShape& tile, Builder& builder) {
  if (tile.weight_parts == 2) return split_weight(weight, builder);
  if (loadable_weight(weight, tile.transposed ? kK : kC)) return weight;
  if (tile.transposed || (tile.dtype != DType::f32 && loadable_weight(weight, kK))) {
    decline("the weight's memory order suits the instance with the other `transposed`");
  }
  const View packed =
      builder.repacked(weight, kFiltersChannelsLast, kNotInVectors, vector_of(tile.dtype))
          .slice(kC, 0, weight.shape[kC]);
  if (!loadable_weight(packed, kC)) decline("each group has a single filter");
  return packed;
}

Declined launch_phases(std::vector<ConvForward> phases, Builder& builder) {
  std::ranges::stable_sort(phases, std::greater{},
                           [](const ConvForward& conv) { return conv.weight.elements(); });
  for (std::span<const ConvForward> left = phases; !left.empty();) {
    const size_t count = std::min<size_t>(left.size(), builder.instance().knob("phases"));
    const std::optional<ConvLaunch> launch = plan_conv_launch(left.first(count), builder);
    if (!launch) return kBeyondTma;
    launch->add_to(builder, [](ConvArgs&, const RunContext&) {});
    left = left.subspan(count);
  }
  return kAccepted;
}

// A launch holds one set of statistics, so each sample gets its own.
Declined launch_samples(const FusedConv& fused, Builder& builder) {
  const Buffer moments = builder.scratch(builder.device().compute_units * kBlockMomentBytes);
  for (i64 sample = 0; sample < fused.conv.x.shape[kN]; ++sample) {
    ConvForward conv = fused.conv;
    for (View* image : {&conv.x, &conv.residual, &conv.out}) *image = image->slice(kN, sample, 1);
    std::optional<ConvLaunch> launch = plan_conv_launch({&conv, 1}, builder);
    if (!launch) return kBeyondTma;
    launch->add_to(builder, [moments](ConvArgs& args, const RunContext& context) {
      args.moments = context.address<QuadMoments>(moments);
    });
    merge_moments(moments_layout(builder, conv.out, launch->grid.x), moments, fused.output_stats,
                  fused.output_stats.stats.slice(kN, sample, 1), builder);
  }
  return kAccepted;
}

// `terms` is the length of a typical sum.
Declined check_precision(const TileShape& tile, Precision precision, i64 groups, double terms) {
  if (tile.dtype != DType::f32) return kAccepted;
  if (tile.weight_parts == 1) {
    return precision == Precision::fast ? Declined{}
                                        : "it multiplies TF32, which needs precision='fast'";
  }
  if (groups > 1) return "it takes one group";
  return terms < kLeastSplitTerms ? "it needs sums of at least 128 terms" : Declined{};
}

// Replaces the views that the kernel cannot use in place, and then calls `launch()`.
template <class Launch>
Declined plan_views(View& x, View& weight, View& out, const TileShape& tile, Builder& builder,
                    const Launch& launch) {
  if (x.elements() == 0) return "the input is empty";
  if (x.shape[kC] < kLeastChannels) return "it needs at least 8 input channels in a group";
  const int multiple = tile.row_channels() / (tile.persistent() ? 2 : 1);
  if (x.shape[kG] > 1 && x.shape[kC] % multiple != 0) {
    return concat("with groups, it needs a multiple of ", multiple, " input channels in each");
  }
  weight = prepared_weight(weight, tile, builder);
  const std::optional<View> image = loadable_image(x, builder);
  if (!image) return kUnalignedPixels;
  x = *image;

  const View result = out;
  const bool staged = !storable(out, tile) && !stores_planes(out, tile);
  if (staged) {
    out = builder.staged(out, kChannelsLast, kNotInVectors, vector_of(out.dtype))
              .slice(kC, 0, out.shape[kC]);
  }
  if (!within_reach(out, tile)) return "its output spans too many elements";
  if (Declined reason = launch()) return reason;
  if (staged) builder.write_back(out, result);
  return kAccepted;
}

template <class Launch>
Declined plan_forward_views(ConvForward& conv, Builder& builder, const Launch& launch) {
  const TileShape tile(builder.instance(), conv.x.dtype);
  if (!conv.geometry.padding.only_zeros()) return "TMA pads only with zeros";
  if (conv.history || conv.upsample != Spatial{1, 1, 1}) return "it takes no history or upsample";
  if (Declined reason = check_precision(tile, conv.geometry.precision, conv.x.shape[kG],
                                        conv.x.shape[kC] * conv.weight.pixels())) {
    return reason;
  }
  if (conv.residual && !storable(conv.residual, tile)) {
    conv.residual =
        builder.repacked(conv.residual, kChannelsLast, kNotInVectors, vector_of(tile.dtype));
  }
  if (!within_reach(conv.residual, tile)) return "its residual spans too many elements";
  return plan_views(conv.x, conv.weight, conv.out, tile, builder, launch);
}

Declined plan_forward(const ConvForward& problem, Builder& builder) {
  ConvForward conv = problem;
  return plan_forward_views(conv, builder, [&] { return launch_phases({conv}, builder); });
}

Declined plan_fused(const FusedConv& problem, Builder& builder) {
  constexpr i64 kMostSamples = 32;
  FusedConv fused = problem;
  if (Declined reason = cannot_emit_moments(fused)) return reason;
  if (fused.conv.x.shape[kN] > kMostSamples) return "it takes at most 32 samples";
  return plan_forward_views(fused.conv, builder, [&] { return launch_samples(fused, builder); });
}

Declined plan_backward_data(const ConvBackwardData& problem, Builder& builder) {
  ConvBackwardData conv = problem;
  const TileShape tile(builder.instance(), conv.dy.dtype);
  const Spatial& stride = conv.geometry.stride;
  const double phases = 1. * stride[0] * stride[1] * stride[2];
  if (phases > kMostPhases) return "it takes strides whose product is at most 64";
  if (Declined reason =
          check_precision(tile, conv.geometry.precision, conv.dy.shape[kG],
                          conv.dy.shape[kC] * std::max(conv.weight.pixels() / phases, 1.))) {
    return reason;
  }
  View weight = conv.weight.swapped(kK, kC);
  return plan_views(conv.dy, weight, conv.dx, tile, builder, [&] {
    conv.weight = weight.swapped(kK, kC);
    return launch_phases(backward_data_phases(conv), builder);
  });
}

const Planner kForward("wgmma", plan_forward);
const Planner kFused("wgmma", plan_fused);
const Planner kBackwardData("wgmma", plan_backward_data);

}  // namespace
}  // namespace dlops::hopper
