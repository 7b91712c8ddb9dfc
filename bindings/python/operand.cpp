#include "operand.h"

#include <algorithm>
#include <string>

namespace dlops::python {
namespace {

enum ViewItem { kAddress, kShape, kStrides, kDtype, kDeviceType, kDeviceId, kViewTail };
constexpr Py_ssize_t kTailItems = 3;  // flags, allocation, allocation_bytes

constexpr const char* kLegacyName = "dltensor";
constexpr const char* kVersionedName = "dltensor_versioned";

int64_t item_bytes(DLDataType dtype) { return std::max(1, dtype.bits * dtype.lanes / 8); }

void read_tail(dlops_tensor& tensor, PyObject* reading, Py_ssize_t first) {
  tensor.flags |= to_integer(tuple_item(reading, first));
  tensor.allocation = to_pointer(tuple_item(reading, first + 1));
  tensor.allocation_bytes = to_integer(tuple_item(reading, first + 2));
}

// CuPy divides a negative byte stride as an unsigned number, so float32's -1 arrives as 2^62 - 1,
// also through whatever wraps its export. No true stride is that large.
int64_t with_its_sign(int64_t stride, int64_t item) {
  constexpr int64_t kAddressSpace = int64_t{1} << 48;
  int64_t bytes = 0;
  const bool wraps = stride > 0 && __builtin_mul_overflow(stride, item, &bytes);
  return wraps && bytes < 0 && bytes > -kAddressSpace ? bytes / item : stride;
}

template <class Managed>
Managed* take(PyObject* capsule, const char* name, const char* used_name, Lease& lease) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, name));
  if (managed == nullptr || PyCapsule_SetName(capsule, used_name) != 0) throw Raised{};
  lease = Lease(managed, [](Managed* owned) {
    const SavedException saved;
    if (owned->deleter != nullptr) owned->deleter(owned);
  });
  return managed;
}

template <class Managed>
struct Exported {
  Managed managed{};
  Operand operand;
  Ref owner;
};

template <class Managed>
void delete_exported(Managed* managed) {
  // A consumer may drop its tensor from any thread, and after the interpreter has gone.
  if (!Py_IsInitialized()) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  delete static_cast<Exported<Managed>*>(managed->manager_ctx);
  PyGILState_Release(state);
}

template <class Managed>
Ref export_as(PyObject* owner, PyObject* view) {
  constexpr bool versioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
  static constexpr const char* name = versioned ? kVersionedName : kLegacyName;
  auto exported = std::make_unique<Exported<Managed>>();
  exported->operand.read_view(view);
  exported->owner = Ref::share(owner);
  Managed& managed = exported->managed;
  managed.dl_tensor = exported->operand.tensor.dl;
  managed.manager_ctx = exported.get();
  managed.deleter = delete_exported<Managed>;
  if constexpr (versioned) {
    managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed.flags = exported->operand.tensor.flags;
  }
  Ref capsule(PyCapsule_New(&managed, name, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, name)) return;  // a consumer renamed it, and owns it now
    delete_exported(static_cast<Managed*>(PyCapsule_GetPointer(self, name)));
  }));
  exported.release();
  return capsule;
}

}  // namespace

void Operand::read(PyObject* source, PyObject* reading) {
  constexpr Py_ssize_t kViewItems = kViewTail + kTailItems;
  const Py_ssize_t items = tuple_size(reading);
  if (items > kViewItems) stream = Ref::share(tuple_item(reading, kViewItems));
  if (items >= kViewItems) return read_view(reading);
  tensor.flags = 0;
  read_capsule(source, tuple_item(reading, 0));
  read_tail(tensor, reading, 1);
}

void Operand::read_view(PyObject* view) {
  tensor = {};
  DLTensor& dl = tensor.dl;
  dl.data = to_pointer(tuple_item(view, kAddress));
  dl.dtype = unpack_dtype(to_integer(tuple_item(view, kDtype)));
  dl.device = {static_cast<DLDeviceType>(to_integer(tuple_item(view, kDeviceType))),
               static_cast<int32_t>(to_integer(tuple_item(view, kDeviceId)))};
  PyObject* sizes = tuple_item(view, kShape);
  PyObject* byte_strides = tuple_item(view, kStrides);
  set_rank(tuple_size(sizes));
  const int64_t item = item_bytes(dl.dtype);
  for (int axis = 0; axis < dl.ndim; ++axis) {
    shape[axis] = to_integer(tuple_item(sizes, axis));
    const int64_t bytes = to_integer(tuple_item(byte_strides, axis));
    strides[axis] = bytes / item;
    if (bytes % item != 0 && shape[axis] > 1) {
      fail(DLOPS_ERROR_VALUE, "has a stride of " + std::to_string(bytes) +
                                  " bytes, which is not a whole number of elements; pass a copy");
    }
  }
  read_tail(tensor, view, kViewTail);
}

void Operand::borrow(const DLPackExchangeAPI& api, PyObject* source) {
  DLTensor borrowed;
  if (api.dltensor_from_py_object_no_sync(source, &borrowed) != 0) throw Raised{};
  set_dl(borrowed);
}

void Operand::read_capsule(PyObject* source, PyObject* capsule) {
  const char* raw_name = PyCapsule_CheckExact(capsule) ? PyCapsule_GetName(capsule) : nullptr;
  const std::string_view name = raw_name != nullptr ? raw_name : "";
  if (name == "dlpack_exchange_api") {
    borrow(*static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule, raw_name)), source);
  } else if (name == kVersionedName) {
    const auto* managed =
        take<DLManagedTensorVersioned>(capsule, raw_name, "used_dltensor_versioned", lease);
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      fail(DLOPS_ERROR_TYPE, "was exported as DLPack " + std::to_string(managed->version.major) +
                                 "; dlops reads version 1");
    }
    tensor.flags = managed->flags;
    set_dl(managed->dl_tensor);
  } else if (name == kLegacyName) {
    set_dl(take<DLManagedTensor>(capsule, raw_name, "used_dltensor", lease)->dl_tensor);
  } else {
    fail(DLOPS_ERROR_TYPE, "has a __dlpack__ that did not return an unused DLPack capsule");
  }
}

void Operand::set_rank(int64_t ndim) {
  if (ndim < 0 || ndim > DLOPS_MAX_RANK) {
    fail(DLOPS_ERROR_VALUE, "has " + std::to_string(ndim) + " axes; dlops takes at most " +
                                std::to_string(DLOPS_MAX_RANK));
  }
  tensor.dl.ndim = ndim;
  tensor.dl.shape = shape;
  tensor.dl.strides = strides;
}

// Copies shape and strides, which in torch point into the live tensor.
void Operand::set_dl(const DLTensor& dl) {
  tensor.dl = dl;
  set_rank(dl.ndim);
  if (dl.ndim > 0 && dl.shape == nullptr) fail(DLOPS_ERROR_VALUE, "was exported without a shape");
  uint64_t dense = 1;
  for (int axis = dl.ndim - 1; axis >= 0; --axis) {
    shape[axis] = dl.shape[axis];
    strides[axis] = dl.strides != nullptr ? with_its_sign(dl.strides[axis], item_bytes(dl.dtype))
                                          : static_cast<int64_t>(dense);
    dense *= shape[axis];
  }
  DLDevice& device = tensor.dl.device;
  if (device.device_type == kDLCUDAManaged) device.device_type = kDLCUDA;
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost ||
      device.device_type == kDLROCMHost) {
    device = {kDLCPU, 0};
  }
}

void Operand::assign(const dlops_tensor& other) {
  tensor = other;
  set_dl(other.dl);
}

bool Operand::is_empty() const { return std::count(shape, shape + tensor.dl.ndim, 0) > 0; }

Ref Operand::view() const {
  const DLTensor& dl = tensor.dl;
  const Ref sizes = make_tuple(dl.ndim, [&](int axis) { return from_integer(shape[axis]); });
  const Ref byte_strides = make_tuple(dl.ndim, [&](int axis) {
    int64_t bytes = 0;
    if (__builtin_mul_overflow(strides[axis], item_bytes(dl.dtype), &bytes) && shape[axis] > 1) {
      fail(DLOPS_ERROR_VALUE, "has a stride that does not fit 64 bits when counted in bytes");
    }
    return from_integer(bytes);
  });
  using Unsigned = unsigned long long;
  return Ref(Py_BuildValue("KOOKiiKKK", reinterpret_cast<Unsigned>(address()), sizes.get(),
                           byte_strides.get(), Unsigned(pack_dtype(dl.dtype)),
                           int{dl.device.device_type}, dl.device.device_id, Unsigned{tensor.flags},
                           reinterpret_cast<Unsigned>(tensor.allocation),
                           Unsigned{tensor.allocation_bytes}));
}

Params read_params(PyObject* op_name, PyObject* fields) {
  Params params(to_text(op_name));
  PyObject *key, *value;
  for (Py_ssize_t position = 0; PyDict_Next(fields, &position, &key, &value);) {
    if (PyUnicode_Check(value)) {
      params.set(to_text(key), to_text(value));
    } else if (PyFloat_Check(value)) {
      params.set(to_text(key), PyFloat_AsDouble(value));
    } else if (PyTuple_Check(value)) {
      std::vector<int64_t> values(tuple_size(value));
      for (size_t i = 0; i < values.size(); ++i) values[i] = to_integer(tuple_item(value, i));
      params.set(to_text(key), values);
    } else {
      const int64_t values[] = {to_integer(value)};
      params.set(to_text(key), values);
    }
  }
  return params;
}

// (owner, view, versioned)
Ref export_capsule(Arguments arguments) {
  return arguments[2] == Py_True ? export_as<DLManagedTensorVersioned>(arguments[0], arguments[1])
                                 : export_as<DLManagedTensor>(arguments[0], arguments[1]);
}

}  // namespace dlops::python
