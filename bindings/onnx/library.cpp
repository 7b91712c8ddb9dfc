// The entry point that ONNX Runtime calls, and the tables that describe each op to it.
#include <stdexcept>

#include "ops.h"

namespace dlops::onnx {
namespace {

constexpr const char* kDomain = "ai.dlops";

template <class Body>
OrtStatus* status_of(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    return ort->CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return ort->CreateStatus(ORT_FAIL, error.what());
  }
}

template <class Op, ONNXTensorElementDataType kType, DLDataTypeCode kCode, uint8_t kBits>
constexpr OrtCustomOp describe() {
  using Self = const OrtCustomOp*;
  OrtCustomOp op{.version = kApiVersion};
  op.GetName = [](Self) { return Op::kName; };
  op.GetStartVersion = [](Self) { return 1; };
  op.GetEndVersion = [](Self) { return 1; };
  op.GetExecutionProviderType = [](Self) { return "CPUExecutionProvider"; };
  op.GetInputTypeCount = [](Self) { return Op::kInputs; };
  op.GetOutputTypeCount = [](Self) { return size_t{1}; };
  op.GetInputType = op.GetOutputType = [](Self, size_t) { return kType; };
  op.GetInputCharacteristic = [](Self, size_t index) {
    return index < Op::kRequiredInputs ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
  };
  op.GetOutputCharacteristic = [](Self, size_t) { return INPUT_OUTPUT_REQUIRED; };
  op.GetInputMemoryType = [](Self, size_t) { return OrtMemTypeDefault; };
  op.CreateKernelV2 = [](Self, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
    return status_of([&] { *kernel = new Op(Attributes(info)); });
  };
  op.KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
    return status_of([&] {
      Invocation invocation(context, {kCode, kBits, 1});
      static_cast<const Op*>(kernel)->compute(invocation);
    });
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<Op*>(kernel); };
  return op;
}

template <class Op>
void add_in_each_type(OrtCustomOpDomain* domain) {
  static constexpr OrtCustomOp kOps[] = {
      describe<Op, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, kDLFloat, 32>(),
      describe<Op, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, kDLFloat, 16>(),
      describe<Op, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, kDLBfloat, 16>()};
  for (const OrtCustomOp& op : kOps) check(ort->CustomOpDomain_Add(domain, &op));
}

// Every session shares it, so it is never released.
OrtCustomOpDomain* shared_domain() {
  static OrtCustomOpDomain* const domain = [] {
    OrtCustomOpDomain* made = nullptr;
    check(ort->CreateCustomOpDomain(kDomain, &made));
    add_in_each_type<Conv>(made);
    add_in_each_type<GroupNorm>(made);
    return made;
  }();
  return domain;
}

// After each of its own ops, ONNX Runtime's pool would spin on the cores that dlops' pool needs.
void stop_spinning(OrtSessionOptions* options) {
  constexpr const char* kKey = "session.intra_op.allow_spinning";
  int is_chosen = 0;
  check(ort->HasSessionConfigEntry(options, kKey, &is_chosen));
  if (!is_chosen) check(ort->AddSessionConfigEntry(options, kKey, "0"));
}

}  // namespace
}  // namespace dlops::onnx

extern "C" DLOPS_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                  const OrtApiBase* base) {
  using namespace dlops::onnx;
  static const OrtApi* const api = ort = base->GetApi(kApiVersion);
  if (api == nullptr) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "dlops needs ONNX Runtime 1.17 or later");
  }
  return status_of([options] {
    check(ort->AddCustomOpDomain(options, shared_domain()));
    stop_spinning(options);
  });
}
