#pragma once

#include <optional>

#include "api/tuning/file.h"
#include "ops/checker.h"
#include "planning/device.h"

namespace dlops {

// Times every kernel that serves the call, on random tensors of its own, so that the caller's are
// never touched. Gives nothing if only one kernel serves it.
std::optional<TunedChoice> measure_fastest(const CheckedCall& call, const Device& device);

}  // namespace dlops
