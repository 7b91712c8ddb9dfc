// Python's limited API with ownership, and with C++ exceptions for its error returns.
#pragma once

#include <Python.h>

#include <exception>
#include <new>
#include <string_view>
#include <utility>

#include "dlops.h"

namespace dlops::python {

// Thrown once a Python exception is set.
struct Raised {};

class Ref {
 public:
  Ref() = default;
  // Takes the new reference that an API call returned, and throws if the call failed.
  explicit Ref(PyObject* owned) : object_(owned) {
    if (owned == nullptr) throw Raised{};
  }
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  static Ref share(PyObject* borrowed) { return Ref(Py_XNewRef(borrowed)); }
  static Ref none() { return share(Py_None); }

  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
  bool is_none() const { return object_ == Py_None; }

  template <class... Arguments>
  Ref operator()(Arguments... arguments) const {
    return Ref(
        PyObject_CallFunctionObjArgs(object_, static_cast<PyObject*>(arguments)..., nullptr));
  }

 private:
  PyObject* object_ = nullptr;
};

inline Ref attribute(PyObject* object, const char* name) {
  return Ref(PyObject_GetAttrString(object, name));
}

inline Py_ssize_t tuple_size(PyObject* tuple) {
  const Py_ssize_t size = PyTuple_Size(tuple);
  if (size < 0) throw Raised{};
  return size;
}

inline PyObject* tuple_item(PyObject* tuple, Py_ssize_t index) {
  PyObject* item = PyTuple_GetItem(tuple, index);
  if (item == nullptr) throw Raised{};
  return item;
}

// `item(i)` returns a Ref.
template <class Item>
Ref make_tuple(Py_ssize_t size, const Item& item) {
  Ref tuple(PyTuple_New(size));
  for (Py_ssize_t i = 0; i < size; ++i) PyTuple_SetItem(tuple.get(), i, item(i).release());
  return tuple;
}

inline int64_t to_integer(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw Raised{};
  return value;
}

inline void* to_pointer(PyObject* object) {
  void* value = PyLong_AsVoidPtr(object);
  if (value == nullptr && PyErr_Occurred()) throw Raised{};
  return value;
}

inline std::string_view to_text(PyObject* object) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (text == nullptr) throw Raised{};
  return {text, static_cast<size_t>(size)};
}

inline Ref from_integer(int64_t value) { return Ref(PyLong_FromLongLong(value)); }

// Messages quote the caller's strings, which libdlops may have cut inside a character.
inline Ref from_text(std::string_view text) {
  return Ref(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

inline Ref errors_attribute(const char* name) {
  return attribute(Ref(PyImport_ImportModule("dlops.errors")).get(), name);
}

[[noreturn]] inline void fail(dlops_status status, std::string_view message) {
  const Ref text = from_text(message);
  const Ref type = errors_attribute("class_of_status")(from_integer(status).get());
  PyErr_SetObject(type.get(), text.get());
  throw Raised{};
}

inline void check(dlops_status status) {
  if (status != DLOPS_OK) fail(status, dlops_last_error());
}

template <class Body>
dlops_status without_gil(const Body& body) {
  PyThreadState* state = PyEval_SaveThread();
  const dlops_status status = body();
  PyEval_RestoreThread(state);
  return status;
}

// Sets the pending exception aside, so that clean-up code may call into Python.
class SavedException {
 public:
  SavedException() { PyErr_Fetch(&type_, &value_, &traceback_); }
  SavedException(const SavedException&) = delete;
  ~SavedException() { PyErr_Restore(type_, value_, traceback_); }

  PyObject* value() {
    PyErr_NormalizeException(&type_, &value_, &traceback_);
    return value_;
  }

 private:
  PyObject *type_, *value_, *traceback_;
};

using Arguments = PyObject* const*;

// The table entry of a module function with `count` positional arguments.
template <Ref (*body)(Arguments), Py_ssize_t count>
PyMethodDef method(const char* name) {
  const auto call = +[](PyObject*, Arguments arguments, Py_ssize_t given) -> PyObject* {
    if (given != count) {
      return PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", count, given);
    }
    try {
      return body(arguments).release();
    } catch (const Raised&) {
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    } catch (const std::exception& error) {
      return PyErr_Format(PyExc_SystemError, "%s", error.what());
    }
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL};
}

}  // namespace dlops::python
