// Reading the arguments that Python passes. Every tensor arrives as the `Operand` of operands.py, and its type and
// shape are compared here with what the kernel is about to read or write.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "blocks.h"

namespace {

// Thrown when a call into Python has already set an exception.
struct PythonError {};

inline void require(bool condition, const char* subject, const char* complaint) {
    if (!condition) throw std::invalid_argument(std::string(subject) + " " + complaint);
}

// A borrowed Python value. `name` says in error messages where it came from.
struct Value {
    PyObject* object;
    const char* name;

    bool is_none() const { return object == Py_None; }
    Index integer() const { return checked(PyLong_AsLongLong(object)); }
    float number() const { return checked(PyFloat_AsDouble(object)); }

    Index integer(Index least, Index most) const {
        const Index value = integer();
        require(least <= value && value <= most, name, "is out of range");
        return value;
    }

    Index size() const {
        require(PyTuple_Check(object) || PyList_Check(object), name, "is not a tuple or a list");
        return PySequence_Size(object);
    }

    Value at(Index index) const {
        require(index < size(), name, "has too few items");
        return {PyTuple_Check(object) ? PyTuple_GetItem(object, index) : PyList_GetItem(object, index), name};
    }

    // An entry of a dictionary, or None if there is none.
    Value operator[](const char* key) const {
        require(object && PyDict_Check(object), name, "is not a dictionary");
        PyObject* entry = PyDict_GetItemString(object, key);
        return {entry ? entry : Py_None, key};
    }

private:
    template <class Number>
    static Number checked(Number value) {
        if (value == -1 && PyErr_Occurred()) throw PythonError{};
        return value;
    }
};

constexpr Index ANY = -1;  // in an expected shape, a dimension that may have any size

// Contiguous memory on the CPU, which the caller keeps alive until the kernel returns.
struct Tensor {
    const char* name;
    char* data;
    Format format;
    Index rank, shape[3];

    explicit Tensor(Value operand) : name(operand.name) {
        data = (char*)operand.at(0).integer();
        format = Format(operand.at(1).integer(0, N_FORMATS - 1));
        const Value sizes = operand.at(2);
        rank = sizes.size();
        require(rank <= 3, name, "has too many dimensions");
        for (Index i = 0; i < rank; i++) shape[i] = sizes.at(i).integer(1, INT32_MAX);
    }

    char* expect(Format wanted, std::initializer_list<Index> sizes) const {
        require(format == wanted, name, "has the wrong dtype");
        auto fits = [](Index expected, Index actual) { return expected == ANY || expected == actual; };
        require(std::equal(sizes.begin(), sizes.end(), shape, shape + rank, fits), name, "has the wrong shape");
        return data;
    }

    template <class T>
    T* as(std::initializer_list<Index> sizes) const {
        return (T*)expect(format_of<T>(), sizes);
    }
};

// The memory of an operand that may be None.
inline char* optional_tensor(Value operand, Format format, std::initializer_list<Index> sizes) {
    return operand.is_none() ? nullptr : Tensor(operand).expect(format, sizes);
}

// The memory of a matrix in a block format, which is [panels, bytes].
inline char* read_panels(Value operand, Format format, Index rows, Index columns) {
    char* data = nullptr;
    with_block_format(format, [&](auto blocks) {
        require(columns % blocks.COLUMNS == 0, operand.name, "has rows that end inside a block");
        const Index panels = (rows + PANEL_ROWS - 1) / PANEL_ROWS;
        data = Tensor(operand).expect(Format::BYTES, {panels, columns / blocks.COLUMNS * blocks.BYTES * PANEL_ROWS});
    });
    return data;
}

// A `Codes.scales_operand()` of foreign.py.
inline Scales read_scales(Value operand, const Matrix& matrix, Format activations) {
    Scales scales{};
    scales.group = operand["group"].integer(1, INT64_MAX / 4);
    require(scales.group % 32 == 0 && matrix.columns % 32 == 0, operand.name, "has groups that are no multiple of 32");
    const Index count = (matrix.rows * matrix.columns + scales.group - 1) / scales.group;
    const Tensor values(operand["scales"]);
    const Value nested = operand["nested"];
    scales.format = !nested.is_none() ? Format::BYTES : values.format == activations ? activations : Format::F32;
    scales.values = values.expect(scales.format, {count});
    scales.zero_points = (const int8_t*)optional_tensor(operand["zero_points"], Format::BYTES, {count});
    if (matrix.format == Format::TABLE_CODES) scales.table = Tensor(operand["table"]).as<float>({16});
    if (!nested.is_none()) {
        scales.nested_table = Tensor(nested.at(0)).as<float>({256});
        scales.nested_scales = Tensor(nested.at(1)).as<float>({(count - 1) / Scales::NESTED_GROUP + 1});
        scales.nested_offset = Tensor(nested.at(2)).as<float>({1});
    }
    return scales;
}

// A `Matrix.operand()` of matrix.py, for activations of type `activations`.
inline Matrix read_matrix(Value operand, Format activations, Index rows, Index columns) {
    Matrix matrix{};
    matrix.format = Format(operand.at(1).integer(0, N_FORMATS - 1));
    matrix.rows = operand.at(2).integer(1, INT32_MAX);
    matrix.columns = operand.at(3).integer(1, INT32_MAX);
    const bool fits = (rows == ANY || rows == matrix.rows) && (columns == ANY || columns == matrix.columns);
    require(fits, operand.name, "has the wrong shape");
    if (matrix.has_blocks()) {
        matrix.data = read_panels(operand.at(0), matrix.format, matrix.rows, matrix.columns);
        matrix.row_bytes = Tensor(operand.at(0)).shape[1] / PANEL_ROWS;
    } else if (matrix.has_codes()) {
        const Index bytes = matrix.rows * matrix.columns / (matrix.format == Format::TABLE_CODES ? 2 : 1);
        matrix.data = Tensor(operand.at(0)).expect(Format::BYTES, {bytes});
        matrix.scales = read_scales(operand.at(5), matrix, activations);
    } else {
        require(matrix.format == activations, operand.name, "has the wrong dtype");
        matrix.data = Tensor(operand.at(0)).expect(activations, {matrix.rows, matrix.columns});
        matrix.row_bytes = matrix.columns * (activations == Format::F32 ? 4 : 2);
    }
    matrix.bias = optional_tensor(operand.at(4), activations, {matrix.rows});
    return matrix;
}

// Call `body` with a value of the element type that `format` names.
template <class Body>
void with_element_type(Format format, Body&& body) {
    if (format == Format::F32) return body(float{});
    if (format == Format::BF16) return body(BF16{});
    require(format == Format::F16, "the input", "has the wrong dtype");
    body(F16{});
}

// Other Python threads run for as long as this lives. No `Value` may be read in that time.
struct WithoutGil {
    PyThreadState* state = PyEval_SaveThread();
    ~WithoutGil() { PyEval_RestoreThread(state); }
};

// `Py_RETURN_NONE` takes no reference in the headers of Python 3.12, although the older Pythons that can load the same
// binary need one.
inline PyObject* none() { return Py_BuildValue(""); }

// The Python function for a kernel that takes keyword arguments. It turns C++ exceptions into Python's.
template <PyObject* (*kernel)(Value)>
PyObject* entry(PyObject*, PyObject*, PyObject* keywords) {
    try {
        return kernel({keywords, "the keyword arguments"});
    } catch (const std::invalid_argument& error) {
        PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    } catch (const PythonError&) {
    }
    return nullptr;
}

// Give Python an opaque handle that owns `value`. `T::NAME` tells the kinds of handle apart.
template <class T>
PyObject* make_handle(T value) {
    auto owned = std::make_unique<T>(std::move(value));
    auto destroy = [](PyObject* handle) { delete (T*)PyCapsule_GetPointer(handle, T::NAME); };
    PyObject* handle = PyCapsule_New(owned.get(), T::NAME, destroy);
    if (handle) owned.release();
    return handle;
}

template <class T>
const T& read_handle(Value handle) {
    require(PyCapsule_IsValid(handle.object, T::NAME), handle.name, "is the wrong kind of handle");
    return *(const T*)PyCapsule_GetPointer(handle.object, T::NAME);
}

}  // namespace
