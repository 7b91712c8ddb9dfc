// GroupNorm and BatchNorm: a pass that sums, the statistics, and a pass that applies them.
#pragma once

#include "norm/moments.h"
#include "norm/normalize.h"
#include "norm/totals.h"
