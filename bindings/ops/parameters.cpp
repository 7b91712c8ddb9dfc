#include "ops/parameters.h"

#include "core/error.h"

namespace dlops {

i64 read_integer(const char* name, i64 value, i64 least) {
  if (value < least || value > kMaxParameter) {
    fail(DLOPS_ERROR_VALUE, name, " is ", value, "; use a value from ", least, " to 2^31 - 1");
  }
  return value;
}

Spatial read_per_axis(const char* name, const int64_t (&values)[3], const Layout& layout,
                      i64 least) {
  Spatial result{least, least, least};
  const int first = 3 - layout.spatial_rank();
  for (int spatial = first; spatial < 3; ++spatial) {
    result[spatial] = read_integer(name, values[spatial - first], least);
  }
  return result;
}

Padding read_padding(const dlops_padding& given, const Layout& layout) {
  Padding padding{read_per_axis("padding", given.before, layout, 0),
                  read_per_axis("padding", given.after, layout, 0)};
  const int first = 3 - layout.spatial_rank();
  for (int spatial = first; spatial < 3; ++spatial) {
    const int32_t mode = given.mode[spatial - first];
    if (mode < DLOPS_PAD_ZEROS || mode > DLOPS_PAD_REPLICATE) {
      fail(DLOPS_ERROR_VALUE, "padding_mode is ", mode, "; use a dlops_padding_mode");
    }
    padding.mode[spatial] = static_cast<PadMode>(mode);
  }
  return padding;
}

void settle_modes(Padding& padding, const Spatial& extents, bool has_history) {
  for (int spatial = 0; spatial < 3; ++spatial) {
    const i64 before = has_history && spatial == 0 ? 0 : padding.before[spatial];
    const i64 widest = std::max(before, padding.after[spatial]);
    PadMode& mode = padding.mode[spatial];
    if (widest == 0) mode = PadMode::zeros;
    if (mode == PadMode::reflect && widest >= extents[spatial]) {
      fail(DLOPS_ERROR_VALUE, "padding is ", widest, " on the ", "DHW"[spatial], " axis of size ",
           extents[spatial], "; padding_mode='reflect' needs padding smaller than the size");
    }
    if (mode == PadMode::replicate && extents[spatial] == 0) {
      fail(DLOPS_ERROR_VALUE, "padding_mode='replicate' has nothing to repeat on the empty ",
           "DHW"[spatial], " axis; use 'zeros'");
    }
  }
}

void check_history_rank(const Layout& layout) {
  if (layout.has(kD)) return;
  fail(DLOPS_ERROR_VALUE, "history needs a time axis, and x has the layout '", layout.text,
       "'; pass tensors with three spatial axes");
}

Activation read_activation(int32_t activation) {
  if (activation < DLOPS_ACTIVATION_NONE || activation > DLOPS_ACTIVATION_GELU_TANH) {
    fail(DLOPS_ERROR_VALUE, "activation is ", activation, "; use a dlops_activation");
  }
  return static_cast<Activation>(activation);
}

}  // namespace dlops
