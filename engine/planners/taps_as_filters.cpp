// Plans a float32 layer of a few filters, which fill little of a tile. Each tap of each filter
// becomes a filter of its own, so that the input is read once, and the products are then added up.
#include "composed/add_taps_args.h"
#include "planners/fitted.h"
#include "planners/igemm/operands.h"
#include "planning/conv_phases.h"
#include "planning/select.h"

namespace dlops {
namespace {

using Args = AddTapsArgs;
// Of a pixel: they fit the narrowest tile, and take no more memory than the input.
constexpr i64 kMostProducts = 32, kVector = 4, kMostExtent = 1 << 29;
constexpr double kAddingTrafficCost = 2;
constexpr AxisOrder kTapsOutermost{kG, kH, kW, kK, kD, kC};

// `conv` with the taps of the axes from `first` on as filters, and no epilogue.
ConvForward multiplied(const ConvForward& conv, int first, Builder& builder) {
  ConvForward part{.x = conv.x, .history = conv.history, .geometry = conv.geometry};
  Extents shape = conv.out.shape;
  for (int axis = first; axis <= kW; ++axis) {
    Padding& padding = part.geometry.padding;
    padding.before[axis - kD] = padding.after[axis - kD] = 0;
    padding.mode[axis - kD] = PadMode::zeros;
    part.geometry.dilation[axis - kD] = 1;
    shape[axis] = conv.x.shape[axis];
    shape[kC] *= conv.weight.shape[axis];
  }
  const i64 products = shape[kC];
  shape[kC] = round_up(products, kVector);
  part.out = builder.temporary("products", DType::f32, shape, kChannelsLast).slice(kC, 0, products);

  const AxisOrder order = first == kH ? kTapsOutermost : AxisOrder{kG, kW, kK, kD, kH, kC};
  const View packed = builder.repacked(conv.weight, order, "its taps become filters", kVector);
  shape = packed.shape;
  shape[kK] = products;
  std::fill(&shape[first], &shape[kW] + 1, 1);
  part.weight = View::dense(packed.name, packed.buffer, DType::f32, shape, kFiltersChannelsLast)
                    .slice(kC, 0, conv.weight.shape[kC]);
  return part;
}

void add_taps(const ConvForward& conv, int first, const View& products, Builder& builder) {
  const auto axis_of = [&](int axis) {
    Args::Axis own{Divisor::of(conv.out.shape[axis]), i32(products.shape[axis]), 1, 1, 0, {}};
    if (axis < first) return own;
    own.taps = conv.weight.shape[axis];
    own.dilation = own.taps > 1 ? conv.geometry.dilation[axis - kD] : 1;
    own.before = conv.geometry.padding.before[axis - kD];
    own.mode = conv.geometry.padding.mode[axis - kD];
    return own;
  };
  const Args args{.items = static_cast<u32>(conv.out.elements()),
                  .pitch = static_cast<u32>(round_up(products.shape[kC], kVector)),
                  .filters = Divisor::of(conv.out.shape[kC]),
                  .depth = Divisor::of(conv.out.shape[kD]),
                  .rows = axis_of(kH),
                  .columns = axis_of(kW),
                  .out = igemm::destination_of(conv.out),
                  .residual = igemm::destination_of(conv.residual),
                  .activation = conv.activation};
  const double bytes = kAddingTrafficCost * (products.bytes() + conv.out.bytes());
  builder.launch("add", {ceil_div(args.items, Args::kThreads)},
                 traffic_seconds(builder.device(), bytes), args,
                 [from = products.buffer, out = conv.out.buffer, residual = conv.residual.buffer,
                  bias = conv.bias](Args& bound, const RunContext& context) {
                   bound.products = context.address<float>(from);
                   bound.out.data = context.address(out);
                   bound.residual.data = context.address(residual);
                   bound.bias = context.channels(bias);
                 });
}

bool is_within_reach(const ConvForward& conv) {
  double pixels = 1. * conv.out.shape[kN] * conv.out.shape[kD];
  for (const int axis : {kH, kW}) {
    const double span = (conv.weight.shape[axis] - 1.) * conv.geometry.dilation[axis - kD];
    const i64 before = std::abs(conv.geometry.padding.before[axis - kD]);
    if (span > kMostExtent || before > kMostExtent) return false;
    pixels *= std::max(conv.x.shape[axis], conv.out.shape[axis]);
  }
  return pixels * conv.out.shape[kC] <= kMostExtent;
}

Declined plan_forward(const ConvForward& conv, Builder& builder) {
  constexpr Spatial kOnes{1, 1, 1};
  if (conv.x.shape[kG] > 1) return "it takes one group";
  if (conv.geometry.stride != kOnes || conv.upsample != kOnes) return "it takes a stride of 1";
  if (conv.x.elements() == 0) return "the input is empty";
  const Extents& weight = conv.weight.shape;
  const i64 most = std::min(kMostProducts, weight[kC]);
  if (weight[kW] < 2 || weight[kK] * weight[kW] > most) {
    return "it needs at most 32 taps along W in all filters, and as many input channels";
  }
  if (!is_within_reach(conv)) return "it takes up to 2^29 outputs, and padding up to 2^29";
  const int first = weight[kK] * weight[kW] * weight[kH] <= most ? kH : kW;
  const ConvForward part = multiplied(conv, first, builder);
  builder.delegate(part);
  add_taps(conv, first, part.out, builder);
  return kAccepted;
}

Declined plan_backward_data(const ConvBackwardData& conv, Builder& builder) {
  if (conv.geometry.stride != Spatial{1, 1, 1}) return "it takes a stride of 1";
  return plan_forward(backward_data_phases(conv).front(), builder);
}

const Planner kPlanners[] = {{"taps_as_filters", plan_forward},
                             {"taps_as_filters", plan_backward_data}};

}  // namespace
}  // namespace dlops
