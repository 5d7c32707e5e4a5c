// A tensor's address, without torch's headers.
#pragma once

#include <pybind11/pybind11.h>

namespace dvdp {

namespace py = pybind11;

inline PyObject* item(py::handle tuple_or_list, int index) {
  return PySequence_Fast_GET_ITEM(tuple_or_list.ptr(), index);
}

// Null for None.
inline void* address(PyObject* tensor) {
  if (tensor == Py_None) return nullptr;
  static PyObject* const name = PyUnicode_InternFromString("data_ptr");
  const auto number = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(tensor, name));
  if (!number) throw py::error_already_set();
  void* data = PyLong_AsVoidPtr(number.ptr());
  // In a storage resized to nothing, as sharded training leaves them, a view's address is its
  // offset. Real addresses are seldom this low, so the question costs nothing.
  if (reinterpret_cast<uintptr_t>(data) < uintptr_t(1) << 40 &&
      py::handle(tensor).attr("untyped_storage")().attr("data_ptr")().cast<uintptr_t>() == 0 &&
      py::handle(tensor).attr("numel")().cast<int64_t>() > 0) {
    throw py::value_error("a tensor's storage has been freed");
  }
  return data;
}

}  // namespace dvdp
