// Checks of the parameters that several ops share.
#pragma once

#include "core/problem.h"
#include "ops/layout.h"

namespace dlops {

inline constexpr i64 kMaxParameter = (i64{1} << 31) - 1;

i64 read_integer(const char* name, i64 value, i64 least);

// A per-axis parameter as (D, H, W). Axes that the layout lacks get `least`.
Spatial read_per_axis(const char* name, const int64_t (&values)[3], const Layout& layout,
                      i64 least);

// The amounts and modes as given; `same` is the caller's to resolve.
Padding read_padding(const dlops_padding& padding, const Layout& layout);

// Checks that each mode can pad an image of these extents, and clears the modes without effect.
void settle_modes(Padding& padding, const Spatial& extents, bool has_history);

void check_history_rank(const Layout& layout);
Activation read_activation(int32_t activation);

inline Spatial spatial_of(const Extents& shape) { return {shape[kD], shape[kH], shape[kW]}; }

}  // namespace dlops
