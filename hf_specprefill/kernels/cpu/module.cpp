// The Python module of one instruction set. Its functions take keyword arguments only.
#include "bind_heads.h"
#include "bind_limits.h"
#include "bind_stack.h"
#include "checksum.h"

namespace {

// The checksum of each of `buffers`, which are the `bytes_operand`s of operands.py, as eight bytes.
PyObject* py_checksums(Value arguments) {
    const Value operands = arguments["buffers"];
    std::vector<Bytes> buffers;
    for (Index i = 0, count = operands.size(); i < count; i++) {
        const Value operand = operands.at(i);
        require(operand.at(1).integer() == Index(Format::BYTES), operand.name, "has the wrong dtype");
        require(operand.at(2).size() == 1, operand.name, "has the wrong shape");
        buffers.push_back({(const char*)operand.at(0).integer(), operand.at(2).at(0).integer(1, INT64_MAX / 2)});
    }
    const int n_threads = read_threads(arguments);
    std::vector<uint64_t> sums;
    {
        WithoutGil unlocked;
        sums = checksums(buffers, n_threads);
    }
    return PyBytes_FromStringAndSize((const char*)sums.data(), sums.size() * sizeof(uint64_t));
}

PyObject* py_threaded(Value) { return PyBool_FromLong(openmp.omp_get_num_threads != nullptr); }

// Fill `openmp` from openmp.py. On failure, Python's error is set.
bool find_openmp() {
    PyObject* finder = PyImport_ImportModule("hf_specprefill.kernels.cpu.openmp");
    PyObject* addresses = finder ? PyObject_CallMethod(finder, "functions", nullptr) : nullptr;
    Py_XDECREF(finder);
    if (!addresses) return false;
    auto bind = [&](auto& function, const char* name) {
        PyObject* address = PyDict_GetItemString(addresses, name);
        function = (std::decay_t<decltype(function)>)(address ? PyLong_AsVoidPtr(address) : nullptr);
    };
    bind(openmp.omp_get_thread_num, "omp_get_thread_num");
    bind(openmp.omp_get_num_threads, "omp_get_num_threads");
    bind(openmp.GOMP_parallel, "GOMP_parallel");
    bind(openmp.kmpc_global_thread_num, "__kmpc_global_thread_num");
    bind(openmp.kmpc_push_num_threads, "__kmpc_push_num_threads");
    bind(openmp.kmpc_fork_call, "__kmpc_fork_call");
    Py_DECREF(addresses);
    return !PyErr_Occurred();
}

template <PyObject* (*kernel)(Value)>
PyMethodDef method(const char* name) {
    return {name, (PyCFunction)(void (*)())entry<kernel>, METH_VARARGS | METH_KEYWORDS, nullptr};
}

PyMethodDef methods[] = {
    method<py_linear>("linear"),
    method<py_grouped_linear>("grouped_linear"),
    method<py_quantise>("quantise"),
    method<py_dequantise>("dequantise"),
    method<py_attend>("attend"),
    method<py_convolve>("convolve"),
    method<py_shift>("shift"),
    method<py_recur>("recur"),
    method<py_replay>("replay"),
    method<py_make_stack>("make_stack"),
    method<py_run_stack>("run_stack"),
    method<py_top>("top"),
    method<py_move>("move"),
    method<py_make_owl>("make_owl"),
    method<py_make_dlite>("make_dlite"),
    method<py_head_step>("head_step"),
    method<py_head_top>("head_top"),
    method<py_checksums>("checksums"),
    method<py_scan>("scan"),
    method<py_multiply_only>("multiply_only"),
    method<py_threaded>("threaded"),
    {nullptr, nullptr, 0, nullptr},
};

#define TEXT_OF(name) #name
#define TEXT(name) TEXT_OF(name)
#define JOINED(a, b) a##b
#define JOIN(a, b) JOINED(a, b)

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, TEXT(SP_MODULE), nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC JOIN(PyInit_, SP_MODULE)() { return find_openmp() ? PyModule_Create(&definition) : nullptr; }
