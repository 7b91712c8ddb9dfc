// The copy op, which the other planners also use as a step.
#pragma once

#include "src_cpu/instances.h"

namespace dlops::cpu {

Declined plan_copy(const Copy& op, Builder& builder);

}  // namespace dlops::cpu
