#include "api/plan.h"

#include "core/error.h"
#include "core/json.h"
#include "planning/select.h"

namespace dlops {
namespace {

Schedule schedule_work(const Work& work, const Device& device, std::string_view kernel) {
  Builder builder(device, work.problem ? &select(*work.problem, device, kernel) : nullptr);
  builder.scratch(work.scratch_bytes);
  for (const Copy& copy : work.before) builder.delegate(copy);
  if (work.problem) plan_with(*work.problem, builder);
  for (const Copy& copy : work.after) builder.delegate(copy);
  Schedule schedule = std::move(builder).finish();
  schedule.copies.insert(schedule.copies.begin(), work.copies.begin(), work.copies.end());
  return schedule;
}

std::string describe(const Schedule& schedule) {
  return Json::object({{"kernel", schedule.instance ? schedule.instance->name : "none"},
                       {"target", schedule.device->name},
                       {"workspace_bytes", schedule.scratch_bytes},
                       {"copies", Json::array(schedule.copies)},
                       {"launches", schedule.steps.size()},
                       {"estimated_seconds", schedule.estimated_seconds}})
      .text();
}

}  // namespace

const Device& device_of(const Call& call, const CheckedCall& checked) {
  const char* const arch = call.params().base.arch;
  return arch ? absent_device(arch) : present_device(checked.device);
}

PlanReference make_plan(const Call& call) {
  const dlops_params& base = call.params().base;
  const CheckedCall checked = check_call(call);
  MemoryRules memory_rules(call, checked);
  memory_rules.check_tensors(call);
  Schedule schedule =
      schedule_work(checked.work, device_of(call, checked), base.kernel ? base.kernel : "");
  const bool runnable = base.arch == nullptr;
  if (runnable) schedule.load();
  std::string description = describe(schedule);
  return PlanReference(new dlops_plan{std::move(memory_rules), std::move(schedule),
                                      std::move(description), runnable});
}

}  // namespace dlops
