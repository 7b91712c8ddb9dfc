// Plans Winograd's F(4, 3) along H, on Hopper. Each strip takes two steps: its inputs become six
// planes, and src_hip/conv/hopper/winograd.h multiplies and finishes them.
#include <bit>

#include "planners/hopper/conv_launch.h"
#include "planners/merge_moments.h"
#include "planners/winograd/serve.h"
#include "planners/winograd/source.h"

namespace dlops::winograd {
namespace {

constexpr i64 kMostSamples = 32, kLongestRun = 8, kExtraColumns = 2, kWarp = 32;
constexpr double kInputInstructions = 18;  // for each element

bool is_three_teams(i64 channels) {
  const u64 team = channels / (3 * RowInputArgs::kThirdChannels);
  return channels % (3 * kChannelMultiple) == 0 && std::has_single_bit(team) && team <= kWarp;
}

class RowSteps {
 public:
  RowSteps(const FusedConv& fused, Builder& builder)
      : fused_(fused),
        conv_(fused.conv),
        builder_(builder),
        filters_(transformed_filters(fused, builder)),
        channels_(filters_.planes.shape[kC]),
        in_thirds_(fused.rms_input && is_three_teams(conv_.x.shape[kC])),
        teams_find_rms_(in_thirds_ ||
                        (fused.rms_input && channels_ <= kWarp * RowInputArgs::kChannels)),
        measures_(measure_input(fused, builder, !teams_find_rms_)) {}

  void add() {
    const i64 taps = filters_.planes.shape[kD], width = conv_.out.shape[kW];
    const i64 pixel_bytes = kTileInputs * channels_ * size_of(DType::f16);
    const std::vector<Strip> strips =
        cut_strips(conv_.out,
                   {.width = 1,
                    .frame_taps = taps,
                    .input_bytes = ceil_div(pixel_bytes * (width + kExtraColumns), width),
                    .most_samples = 1,
                    .waves_of_tile = waves_of_pixel() * (width + kExtraColumns) / width},
                   strip_limit(filters_));
    const View largest = planes_of(strips.front(), strips.front().shape[kD] + taps - 1);
    if (largest.bytes() > kMostStripBytes) decline("a single tile would be too large");
    planes_ = builder_.scratch(largest.bytes());

    const i64 strips_of_sample = std::ssize(strips) / conv_.out.shape[kN];
    if (fused_.output_stats.stats) {
      moments_ = builder_.scratch(strips_of_sample * builder_.device().compute_units *
                                  hopper::kBlockMomentBytes);
    }
    for (i64 sample = 0; sample < conv_.out.shape[kN]; ++sample) {
      i64 blocks = 0;
      for (const Strip& strip :
           std::span(strips).subspan(sample * strips_of_sample, strips_of_sample)) {
        const StripSource source(fused_, measures_, strip, 1);
        const View planes = planes_of(strip, source.frames);
        spread(source, planes);
        blocks +=
            multiply(strip, source, planes, advanced(moments_, blocks * hopper::kBlockMomentBytes));
      }
      if (fused_.output_stats.stats) merge(sample, blocks);
    }
  }

 private:
  double waves_of_pixel() const {
    const hopper::TileShape tile(builder_.instance(), DType::f16);
    const i64 clusters = builder_.device().compute_units / tile.cluster;
    const i64 side_by_side = clusters / ceil_div(conv_.out.shape[kC], tile.channels);
    return 1. / (std::max<i64>(side_by_side, 1) * tile.cluster * tile.pixels);
  }

  View planes_of(const Strip& strip, i64 frames) const {
    return View::dense(
        "planes", planes_, DType::f16,
        {kTileInputs, 1, channels_, frames, strip.shape[kH], strip.shape[kW] + kExtraColumns},
        kChannelsLast);
  }

  void spread(const StripSource& source, const View& planes) {
    const i64 vectors =
        channels_ / (in_thirds_ ? RowInputArgs::kThirdChannels : RowInputArgs::kChannels);
    const i64 busy = vectors / (in_thirds_ ? 3 : 1);
    const i64 run = even_piece(planes.shape[kH],
                               run_length(builder_.device(), planes.pixels() * busy, kLongestRun));
    const i64 team = teams_find_rms_ ? std::bit_ceil<u64>(busy) : busy;
    const i64 row_blocks = ceil_div(planes.shape[kW] * team, RowInputArgs::kThreads);
    const RowInputArgs args{.source = source.args,
                            .rms = teams_find_rms_ ? rms_of(fused_) : Rms{},
                            .team = Divisor::of(team),
                            .row_blocks = Divisor::of(row_blocks),
                            .vectors = static_cast<u32>(vectors),
                            .columns = static_cast<u32>(planes.shape[kW]),
                            .run_tiles = static_cast<u32>(run),
                            .tile_rows = static_cast<u32>(planes.shape[kH]),
                            .plane_stride = static_cast<u32>(planes.pixels() * vectors)};
    const double elements = 1. * planes.pixels() * kTileOutputs * channels_;
    builder_.launch(in_thirds_ ? "thirds" : "inputs",
                    {row_blocks * ceil_div(planes.shape[kH], run), planes.shape[kD]},
                    pass_seconds(builder_.device(), 2 * elements + planes.bytes(),
                                 kInputInstructions * elements * team / busy),
                    args, [source, to = planes_](RowInputArgs& bound, const RunContext& context) {
                      source.bind(bound.source, context);
                      bound.planes = context.address(to);
                    });
  }

  // Returns the count of its blocks.
  i64 multiply(const Strip& strip, const StripSource& source, const View& planes, Buffer moments) {
    const auto first_rows = [&](const View& image) {
      const View all = strip.outputs(image, conv_.out, 1);
      return all.slice(kH, 0, strip.shape[kH], kTileOutputs);
    };
    const ConvForward product{.x = planes,
                              .weight = filters_.planes,
                              .out = first_rows(conv_.out),
                              .bias = conv_.bias,
                              .residual = first_rows(conv_.residual),
                              .geometry = source.geometry,
                              .activation = conv_.activation};
    std::optional<hopper::ConvLaunch> launch = hopper::plan_conv_launch({&product, 1}, builder_);
    if (!launch) decline(hopper::kBeyondTma);
    // The kernel counts every row.
    constexpr int kVector = RowInputArgs::kChannels;
    launch->args.phase[0].out.stride[1] = conv_.out.stride[kH] / kVector;
    launch->args.residual.stride[1] = conv_.residual.stride[kH] / kVector;
    launch->args.out_height = strip.outputs(conv_.out, conv_.out, 1).shape[kH];
    launch->args.bias_channels = conv_.weight.shape[kK];
    launch->add_to(builder_, [moments, filter_units = filters_.units, unit = source.units](
                                 hopper::ConvArgs& bound, const RunContext& context) {
      bound.filter_units = context.address<float>(filter_units);
      bound.input_unit = context.address<float>(unit);
      bound.moments = context.address<QuadMoments>(moments);
    });
    return launch->grid.x;
  }

  void merge(i64 sample, i64 blocks) {
    merge_moments(hopper::moments_layout(builder_, conv_.out, blocks), moments_,
                  fused_.output_stats, fused_.output_stats.stats.slice(kN, sample, 1), builder_);
  }

  const FusedConv& fused_;
  const ConvForward& conv_;
  Builder& builder_;
  Filters filters_;
  i64 channels_;
  bool in_thirds_;
  bool teams_find_rms_;  // which saves a pass over the input
  Measures measures_;
  Buffer planes_, moments_;
};

void add_steps(const FusedConv& fused, Builder& builder) {
  const ConvForward& conv = fused.conv;
  if (conv.x.shape[kN] > kMostSamples) decline("it takes at most 32 samples");
  for (const View& image : {conv.out, conv.residual}) {
    if (image.reach() / RowInputArgs::kChannels > 0x7fffffff / kTileOutputs) {
      decline("its output or residual spans too many elements");
    }
  }
  RowSteps(fused, builder).add();
}

const auto kPlanners = planners<add_steps>("winograd_rows");

}  // namespace
}  // namespace dlops::winograd
