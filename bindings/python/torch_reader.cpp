#include "torch_reader.h"

namespace dlops::python {

TorchReader::TorchReader(PyObject* functions)
    : api_(static_cast<DLPackExchangeAPI*>(
          PyCapsule_GetPointer(tuple_item(functions, 0), "dlpack_exchange_api"))),
      is_grad_enabled_(Ref::share(tuple_item(functions, 1))),
      is_neg_(Ref::share(tuple_item(functions, 2))),
      storage_of_(Ref::share(tuple_item(functions, 3))),
      address_of_storage_(Ref::share(tuple_item(functions, 4))),
      requires_grad_(PyUnicode_InternFromString("requires_grad")) {
  if (api_ == nullptr) throw Raised{};
}

bool TorchReader::read(PyObject* tensor, Operand& operand) const {
  const bool requires_grad = Ref(PyObject_GetAttr(tensor, requires_grad_.get())).get() == Py_True;
  if (requires_grad && is_grad_enabled_().get() == Py_True) return false;
  if (is_neg_(tensor).get() == Py_True) return false;
  void* base = nullptr;
  Py_ssize_t bytes = 0;
  try {
    const Ref storage = storage_of_(tensor);
    base = to_pointer(address_of_storage_(storage.get()).get());
    bytes = PyObject_Size(storage.get());
    if (bytes < 0) throw Raised{};
  } catch (const Raised&) {
    if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) throw;
    PyErr_Clear();
    return false;
  }
  if (base == nullptr) return false;
  operand.borrow(*api_, tensor);
  operand.tensor.flags = 0;
  operand.tensor.allocation = base;
  operand.tensor.allocation_bytes = bytes;
  return true;
}

}  // namespace dlops::python
