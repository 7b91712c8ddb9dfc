// Reads what a framework's adapter says about a tensor. dlops/frameworks/base.py has the forms.
#pragma once

#include <memory>

#include "object.h"
#include "params.h"

namespace dlops::python {

// A DLPack tensor that we took over. Dropping it calls its producer's deleter.
using Lease = std::shared_ptr<void>;

// Points into itself, so it stays where it was made.
struct Operand {
  Operand() {}
  Operand(const Operand&) = delete;

  void read(PyObject* source, PyObject* reading);
  void read_view(PyObject* view);
  void borrow(const DLPackExchangeAPI& api, PyObject* source);
  void assign(const dlops_tensor& other);

  Ref view() const;
  void* address() const { return static_cast<char*>(tensor.dl.data) + tensor.dl.byte_offset; }
  bool is_empty() const;

  dlops_tensor tensor;
  int64_t shape[DLOPS_MAX_RANK];
  int64_t strides[DLOPS_MAX_RANK];
  Lease lease;
  Ref stream;  // set if the tensor names a stream of its own

 private:
  void read_capsule(PyObject* source, PyObject* capsule);
  void set_rank(int64_t ndim);
  void set_dl(const DLTensor& dl);
};

Params read_params(PyObject* op_name, PyObject* fields);

Ref export_capsule(Arguments arguments);

}  // namespace dlops::python
