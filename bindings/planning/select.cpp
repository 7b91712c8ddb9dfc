#include "planning/select.h"

#include "core/error.h"

namespace dlops {
namespace {

using PlannerKey = std::pair<std::string, std::string>;  // algorithm, op

// Written only while the library's static objects are constructed.
std::map<PlannerKey, PlannerFunction>& planners() {
  static auto& table = *new std::map<PlannerKey, PlannerFunction>;
  return table;
}

std::vector<Candidate> ranked(const Problem& problem, const Device& device,
                              const std::function<bool(const Instance&)>& wanted) {
  std::vector<Candidate> found;
  for (const Instance* instance : instances_for(device.name)) {
    if (!instance->serves(op_name(problem), dtype_of(problem)) || !wanted(*instance)) continue;
    Builder builder(device, instance);
    Declined declined = plan_with(problem, builder);
    found.push_back({instance, declined, std::move(builder).finish().estimated_seconds});
  }
  std::stable_sort(found.begin(), found.end(), [](const Candidate& a, const Candidate& b) {
    if (a.declined || b.declined) return !a.declined && b.declined;
    return a.estimated_seconds < b.estimated_seconds;
  });
  return found;
}

[[noreturn]] void fail_unmatched(const Problem& problem, const Device& device,
                                 std::string_view kernel) {
  const std::string what = concat(dtype_name(dtype_of(problem)), " ", op_name(problem));
  if (kernel.empty()) {
    fail(DLOPS_ERROR_UNSUPPORTED, "this build has no ", what, " kernel for ", device.name,
         "; install a build whose DLOPS_TARGETS includes it");
  }
  fail(DLOPS_ERROR_VALUE, "kernel='", kernel, "' is not a ", what, " kernel of ", device.name,
       "; pick one from dlops.kernels('", op_name(problem), "', '", device.name, "')");
}

}  // namespace

void add_planner(const char* algorithm, const char* op, PlannerFunction planner) {
  planners()[{algorithm, op}] = std::move(planner);
}

Declined plan_with(const Problem& problem, Builder& builder) {
  const auto planner = planners().find({builder.instance().algorithm, op_name(problem)});
  if (planner == planners().end()) {
    return "this library has no planner for " + builder.instance().algorithm;
  }
  try {
    return planner->second(problem, builder);
  } catch (const Error& error) {
    // A limit met deep inside a planner rules out this instance, not the others.
    if (error.status() != DLOPS_ERROR_UNSUPPORTED) throw;
    return error.what();
  }
}

std::vector<Candidate> candidates(const Problem& problem, const Device& device) {
  return ranked(problem, device, [](const Instance& instance) { return !instance.is_reference(); });
}

const Instance& select(const Problem& problem, const Device& device, std::string_view kernel) {
  const std::vector<Candidate> found = ranked(problem, device, [kernel](const Instance& instance) {
    if (kernel.empty()) return !instance.is_reference();
    return kernel == "reference" ? instance.is_reference() : instance.name == kernel;
  });
  if (found.empty()) fail_unmatched(problem, device, kernel);
  const Candidate& best = found.front();
  if (!best.declined) return *best.instance;
  if (!kernel.empty()) {
    fail(DLOPS_ERROR_VALUE, "kernel='", kernel, "' cannot serve this ", op_name(problem), ": ",
         *best.declined, "; leave kernel out to let dlops choose");
  }
  fail(DLOPS_ERROR_UNSUPPORTED, "no kernel of ", device.name, " serves this ", op_name(problem),
       " (", found.back().instance->name, ": ", *found.back().declined,
       "); split the call into smaller ones");
}

Schedule schedule(const Problem& problem, const Device& device, std::string_view kernel) {
  Builder builder(device, &select(problem, device, kernel));
  plan_with(problem, builder);
  return std::move(builder).finish();
}

}  // namespace dlops
