// The bytes that identify a call, apart from its addresses: the key of the cache in call.cpp.
#pragma once

#include <cstring>
#include <string_view>

#include "operand.h"

namespace dlops::python {

class Signature {
 public:
  template <class T>
  void add(const T& value) {
    append(&value, sizeof value);
  }

  void add_tensor(const dlops_tensor* tensor) {
    add<int8_t>(tensor != nullptr ? tensor->dl.ndim : -1);
    if (tensor == nullptr) return;
    add(tensor->dl.dtype);
    add(tensor->dl.device);
    for (int axis = 0; axis < tensor->dl.ndim; ++axis) {
      add(tensor->dl.shape[axis]);
      add(tensor->dl.strides[axis]);
    }
  }

  // Tells types apart, where a Python dict would take 1, 1.0 and True for one key.
  void add_option(PyObject* option) {
    if (!usable_) return;  // also ends the walk of a list that holds itself
    if (option == Py_None || PyBool_Check(option)) {
      add(option == Py_None ? 'n' : option == Py_True ? 'y' : 'x');
    } else if (PyLong_CheckExact(option)) {
      int overflow = 0;
      add('i');
      add(PyLong_AsLongLongAndOverflow(option, &overflow));
      if (overflow != 0) usable_ = false;
    } else if (PyFloat_CheckExact(option)) {
      add('f');
      add(PyFloat_AsDouble(option));
    } else if (PyUnicode_CheckExact(option)) {
      add_text(option);
    } else if (PyTuple_Check(option)) {
      add_items(option, PyTuple_Size(option), PyTuple_GetItem);
    } else if (PyList_CheckExact(option)) {
      add_items(option, PyList_Size(option), PyList_GetItem);
    } else {
      usable_ = false;
    }
  }

  // False if the call is too long or too unusual to cache.
  bool usable() const { return usable_; }
  std::string_view bytes() const { return {bytes_, size_}; }

 private:
  void append(const void* data, size_t size) {
    if (size > sizeof bytes_ - size_) {
      usable_ = false;
      return;
    }
    std::memcpy(bytes_ + size_, data, size);
    size_ += size;
  }

  void add_text(PyObject* option) {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(option, &size);
    if (text == nullptr) {
      PyErr_Clear();  // the parser reports it
      usable_ = false;
      return;
    }
    add('s');
    add(size);
    append(text, size);
  }

  void add_items(PyObject* items, Py_ssize_t size, PyObject* (*item)(PyObject*, Py_ssize_t)) {
    add('(');
    for (Py_ssize_t i = 0; i < size; ++i) add_option(item(items, i));
    add(')');
  }

  char bytes_[2048];
  size_t size_ = 0;
  bool usable_ = true;
};

}  // namespace dlops::python
