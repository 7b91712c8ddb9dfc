#include "ops.h"

#include <algorithm>
#include <array>
#include <stdexcept>

namespace dlops::onnx {
namespace {

int32_t activation_of(const Attributes& attributes) {
  constexpr std::array kNames{"none", "relu", "silu", "gelu", "gelu_tanh"};  // dlops_activation
  const std::string name = attributes.text("activation").value_or("none");
  const auto found = std::ranges::find(kNames, name);
  if (found == kNames.end()) {
    throw std::invalid_argument("activation is '" + name +
                                "'; use none, relu, silu, gelu or gelu_tanh");
  }
  return static_cast<int32_t>(found - kNames.begin());
}

}  // namespace

Conv::Conv(const Attributes& attributes) {
  check(dlops_params_init(DLOPS_OP_CONV, &params_, sizeof params_));
  // The attribute holds one run of values, one for each axis, for each of the fields.
  const auto read = [&](const char* name, std::initializer_list<int64_t*> fields) {
    const std::vector<int64_t> values = attributes.integers(name);
    if (values.empty()) return;
    if (axes_ == 0) axes_ = values.size() / fields.size();
    if (axes_ > 3 || values.size() != axes_ * fields.size()) {
      throw std::invalid_argument(std::string(name) + " has " + std::to_string(values.size()) +
                                  " values; all attributes must describe the same 1 to 3 axes");
    }
    const int64_t* next = values.data();
    for (int64_t* field : fields) {
      std::copy_n(next, axes_, field);
      next += axes_;
    }
  };
  dlops_conv_geometry& geometry = params_.geometry;
  read("strides", {geometry.stride});
  read("dilations", {geometry.dilation});
  read("pads", {geometry.padding.before, geometry.padding.after});
  read("upsample", {params_.upsample});
  geometry.padding.same = attributes.integer("same").value_or(0) != 0;
  geometry.groups = attributes.integer("group").value_or(1);
  params_.activation = activation_of(attributes);
}

void Conv::compute(Invocation& invocation) const {
  std::array<const dlops_tensor*, DLOPS_CONV_SLOTS> slots{};
  for (size_t index = 0; index < kInputs; ++index) slots[index] = invocation.input(index);
  const size_t rank = slots[DLOPS_CONV_WEIGHT]->dl.ndim;
  if (axes_ != 0 && rank != axes_ + 2) {
    throw std::invalid_argument("the attributes describe " + std::to_string(axes_) +
                                " axes, but the weight has rank " + std::to_string(rank));
  }
  invocation.run(DLOPS_OP_CONV, &params_, slots);
}

GroupNorm::GroupNorm(const Attributes& attributes) {
  check(dlops_params_init(DLOPS_OP_GROUP_NORM, &params_, sizeof params_));
  const std::optional<int64_t> groups = attributes.integer("num_groups");
  is_per_channel_ = !groups;
  params_.num_groups = groups.value_or(1);
  params_.eps = attributes.real("epsilon").value_or(1e-5f);
  params_.activation = activation_of(attributes);
}

void GroupNorm::compute(Invocation& invocation) const {
  std::array<const dlops_tensor*, DLOPS_GROUP_NORM_SLOTS> slots{};
  for (size_t index = 0; index < kInputs; ++index) slots[index] = invocation.input(index);
  dlops_group_norm_params params = params_;
  const DLTensor& x = slots[DLOPS_GROUP_NORM_X]->dl;
  if (is_per_channel_ && x.ndim > 1) params.num_groups = std::max<int64_t>(x.shape[1], 1);
  invocation.run(DLOPS_OP_GROUP_NORM, &params, slots);
}

}  // namespace dlops::onnx
