// One call of an op, from Python objects to the launch.
#pragma once

#include "object.h"

namespace dlops::python {

// (op, inputs, options, out, stream, may_intercept)
Ref run(Arguments arguments);

// (op, slot, tensor) -> (view, owner), or None if the tensor needs its framework's own route.
Ref read_tensor(Arguments arguments);

}  // namespace dlops::python
