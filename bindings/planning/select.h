// Planners, and the choice among the instances that they serve.
#pragma once

#include <optional>

#include "planning/schedule.h"

namespace dlops {

// Why an instance cannot serve a problem, as a clause for users; nothing if it can.
using Declined = std::optional<std::string>;
inline constexpr std::nullopt_t kAccepted = std::nullopt;

using PlannerFunction = std::function<Declined(const Problem&, Builder&)>;
void add_planner(const char* algorithm, const char* op, PlannerFunction planner);

// One static object a planner: `const Planner kForward("igemm", plan_forward);`
struct Planner {
  template <class Op>
  Planner(const char* algorithm, Declined (*plan)(const Op&, Builder&)) {
    add_planner(algorithm, op_name(Op{}), [plan](const Problem& problem, Builder& builder) {
      return plan(std::get<Op>(problem), builder);
    });
  }
};

struct Candidate {
  const Instance* instance;
  Declined declined;
  double estimated_seconds;
};

// Every instance of the problem's op and type but the reference ones, fastest first.
std::vector<Candidate> candidates(const Problem& problem, const Device& device);

// `kernel` is a registry name, "reference", or empty for the lowest estimate.
const Instance& select(const Problem& problem, const Device& device, std::string_view kernel);
Schedule schedule(const Problem& problem, const Device& device, std::string_view kernel);

// Runs the planner of the builder's instance.
Declined plan_with(const Problem& problem, Builder& builder);

}  // namespace dlops
