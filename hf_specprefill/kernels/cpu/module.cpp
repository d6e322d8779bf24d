// The Python module of one instruction set. Tensors arrive as addresses, checked by the callers in this package.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <new>
#include <vector>

#include "decoder.h"
#include "heads.h"
#include "top.h"

namespace {

using Address = unsigned long long;
using Size = long long;

// Call `body` with a value of the element type, without the GIL. The codes are those of `DTYPES` in backend.py.
template <class Body> PyObject* with_dtype(int dtype, Body&& body) {
    bool out_of_memory = false;
    Py_BEGIN_ALLOW_THREADS
    try {
        dtype == 0 ? body(float{}) : dtype == 1 ? body(BF16{}) : body(F16{});
    } catch (const std::bad_alloc&) {
        out_of_memory = true;
    }
    Py_END_ALLOW_THREADS
    if (out_of_memory) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

struct AttentionArguments {
    Address keys, values, tokens, sinks;
    Size heads, kv_heads, capacity, size, window;
    float scale, softcap;

    static int parse(PyObject* tuple, void* to) {
        auto& a = *(AttentionArguments*)to;
        return PyArg_ParseTuple(tuple, "KKKKLLLLLff", &a.keys, &a.values, &a.tokens, &a.sinks, &a.heads, &a.kv_heads,
                                &a.capacity, &a.size, &a.window, &a.scale, &a.softcap);
    }
    template <class T> Attention<T> as() const {
        return {(T*)keys, (T*)values, (const Token*)tokens, (const float*)sinks, heads, kv_heads, capacity, size,
                window, scale, softcap};
    }
};

PyObject* py_linear(PyObject*, PyObject* args) {
    int dtype, threads;
    Address x, weight, bias, out;
    Size tokens, outputs, inner;
    if (!PyArg_ParseTuple(args, "iiKKKKLLL", &dtype, &threads, &x, &weight, &bias, &out, &tokens, &outputs, &inner))
        return nullptr;
    return with_dtype(dtype, [&](auto element) {
        using T = decltype(element);
        const Linear<T> layer{(const T*)weight, (const T*)bias, outputs, inner};
        run_team(threads, matmul_scratch(inner), [&](Member m) { linear(m, layer, (const T*)x, tokens, (T*)out); });
    });
}

PyObject* py_attend(PyObject*, PyObject* args) {
    int dtype, threads;
    AttentionArguments attention;
    Address query, key, value, out;
    Size tokens;
    if (!PyArg_ParseTuple(args, "iiO&KKKKL", &dtype, &threads, AttentionArguments::parse, &attention, &query, &key,
                          &value, &out, &tokens))
        return nullptr;
    return with_dtype(dtype, [&](auto element) {
        using T = decltype(element);
        const auto a = attention.as<T>();
        run_team(threads, a.scratch(), [&](Member m) {
            for (Index t = m.begin(tokens), width = a.kv_heads * a.size; t < m.end(tokens); t++)
                append(a, a.tokens[t], (const T*)key + t * width, (const T*)value + t * width);
            m.wait();
            attend(m, a, 0, tokens, (const T*)query, (T*)out);
        });
    });
}

// One of several decoder layers that differ in nothing else.
struct LayerArguments {
    Address weights;  // of 18 addresses: four norms, then the weight and bias of seven linear layers, as in `Decoder`
    Address keys, values;
    Size window;
};

// Run `count` layers one after the other. `out` is [count, tokens, hidden], and `unread` applies to the last.
PyObject* py_decode(PyObject*, PyObject* args) {
    int dtype, threads;
    AttentionArguments shared;
    Address layers, x, cos, sin, out;
    Size count, tokens, unread, hidden, wide;
    float epsilon, residual_scale;
    if (!PyArg_ParseTuple(args, "iiO&KLKKKKLLLLff", &dtype, &threads, AttentionArguments::parse, &shared, &layers, &count,
                          &x, &cos, &sin, &out, &tokens, &unread, &hidden, &wide, &epsilon, &residual_scale))
        return nullptr;
    return with_dtype(dtype, [&](auto element) {
        using T = decltype(element);
        const auto* own = (const LayerArguments*)layers;
        const Index queries = shared.heads * shared.size, keys = shared.kv_heads * shared.size;
        auto decoder = [&](Index index) {
            auto at = [&](int i) { return (const T*)((const Address*)own[index].weights)[i]; };
            auto layer = [&](int i, Index outputs, Index inner) { return Linear<T>{at(4 + 2 * i), at(5 + 2 * i), outputs, inner}; };
            return Decoder<T>{at(0), at(1), at(2), at(3),
                              layer(0, queries, hidden), layer(1, keys, hidden), layer(2, keys, hidden),
                              layer(3, hidden, queries), layer(4, wide, hidden), layer(5, wide, hidden),
                              layer(6, hidden, wide), epsilon, residual_scale};
        };
        const std::unique_ptr<T[]> workspace(new T[decoder(0).workspace(tokens)]);
        const Index scratch = std::max(shared.as<T>().scratch(), matmul_scratch(std::max<Index>({hidden, wide, queries})));
        run_team(threads, scratch, [&](Member m) {
            auto a = shared.as<T>();
            for (Index i = 0; i < count; i++) {
                T* to = (T*)out + i * tokens * hidden;
                a.keys = (T*)own[i].keys, a.values = (T*)own[i].values, a.window = own[i].window;
                const T* from = i ? to - tokens * hidden : (const T*)x;
                decode(m, decoder(i), a, from, (const T*)cos, (const T*)sin, tokens, i + 1 < count ? 0 : unread,
                       workspace.get(), to);
            }
        });
    });
}

// A tuple of `count` items, or null if one cannot be made.
template <class Make> PyObject* tuple_of(Size count, Make&& make) {
    PyObject* tuple = PyTuple_New(count);
    for (Size i = 0; tuple && i < count; i++) {
        PyObject* item = make(i);
        if (!item || PyTuple_SetItem(tuple, i, item)) Py_CLEAR(tuple);
    }
    return tuple;
}

// Two tuples of `rows` tuples of `k`: the places and the shares that `fill` writes without the GIL.
template <class Fill> PyObject* tops(int dtype, Size rows, Size k, Fill&& fill) {
    std::vector<float> shares;
    std::vector<int64_t> places;
    PyObject* done = with_dtype(dtype, [&](auto element) {
        shares.resize(rows * k), places.resize(rows * k);
        fill(element, shares.data(), places.data());
    });
    if (!done) return nullptr;
    Py_DECREF(done);
    auto table = [&](auto& values, auto convert) {
        return tuple_of(rows, [&](Size r) { return tuple_of(k, [&](Size i) { return convert(values[r * k + i]); }); });
    };
    return Py_BuildValue("(NN)", table(places, PyLong_FromLongLong), table(shares, PyFloat_FromDouble));
}

PyObject* py_top(PyObject*, PyObject* args) {
    int dtype, threads;
    Address logits;
    Size rows, size, k;
    if (!PyArg_ParseTuple(args, "iiKLLL", &dtype, &threads, &logits, &rows, &size, &k)) return nullptr;
    return tops(dtype, rows, k, [&](auto element, float* shares, int64_t* places) {
        run_team(threads, 0, [&](Member m) {
            for (Index r = m.begin(rows); r < m.end(rows); r++)
                top((const decltype(element)*)logits + r * size, size, k, shares + r * k, places + r * k);
        });
    });
}

// `head` addresses an `Owl` or a `DLite`. The arguments after it are the rest of `Step`.
PyObject* py_head_step(PyObject*, PyObject* args) {
    int is_dlite, threads;
    Address head, at[7];
    Size count;
    if (!PyArg_ParseTuple(args, "piKLKKKKKKK", &is_dlite, &threads, &head, &count, at, at + 1, at + 2, at + 3, at + 4, at + 5, at + 6))
        return nullptr;
    auto floats = [&](int i) { return (float*)at[i]; };
    const Step step{threads, count, floats(0), floats(1), floats(2), floats(3), floats(4), floats(5), floats(6)};
    return with_dtype(0, [&](auto) { is_dlite ? dlite_step(*(const DLite*)head, step) : owl_step(*(const Owl*)head, step); });
}

PyObject* py_head_top(PyObject*, PyObject* args) {
    int threads;
    Address candidates, query;
    Size rows, size, k;
    if (!PyArg_ParseTuple(args, "iKKLLL", &threads, &candidates, &query, &rows, &size, &k)) return nullptr;
    return tops(0, rows, k, [&](auto, float* shares, int64_t* places) {
        best_candidates(*(const Candidates*)candidates, Rows((const float*)query, rows, size), threads, k, shares, places);
    });
}

// Copy slots within one row of `count` buffers, each described by (address, heads, capacity, bytes of a slot).
PyObject* py_move(PyObject*, PyObject* args) {
    Address buffers, pairs;
    Size count, row, moves;
    if (!PyArg_ParseTuple(args, "KLLKL", &buffers, &count, &row, &pairs, &moves)) return nullptr;
    for (const Size* b = (const Size*)buffers; count--; b += 4)
        for (Size head = 0; head < b[1]; head++) {
            char* slots = (char*)b[0] + (row * b[1] + head) * b[2] * b[3];
            for (const Size* p = (const Size*)pairs; p < (const Size*)pairs + 2 * moves; p += 2)
                std::memcpy(slots + p[1] * b[3], slots + p[0] * b[3], b[3]);
        }
    Py_RETURN_NONE;
}

// Read memory and do nothing with it, each thread in `streams` places at once: the limit of a one-token pass.
PyObject* py_scan(PyObject*, PyObject* args) {
    int threads;
    Address start;
    Size bytes, streams;
    if (!PyArg_ParseTuple(args, "iKLL", &threads, &start, &bytes, &streams)) return nullptr;
    return with_dtype(0, [&](auto) {
        run_team(threads, LANES, [&](Member m) {
            const Index length = bytes / 64 / m.size / streams * 64;
            const char* own = (const char*)start + m.rank * streams * length;
            Bits seen = {};
            with_constant<8>(streams, [&](auto count) {
                for (const char* at = own; at < own + length; at += 64)
                    UNROLL for (int s = 0; s < count; s++) {
                        __builtin_prefetch(at + s * length + LEAD, 0, 3);
                        seen |= read<Bits>(at + s * length);
                    }
            });
            write(m.scratch, seen);
        });
    });
}

// The instruction sets that this CPU runs, best first. Only safe to call on the portable build.
PyObject* py_runnable(PyObject*, PyObject*) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return Py_BuildValue("(sss)", "avx512", "avx2", "portable");
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Py_BuildValue("(ss)", "avx2", "portable");
#endif
    return Py_BuildValue("(s)", "portable");
}

PyObject* py_threaded(PyObject*, PyObject*) {
#ifdef _OPENMP
    Py_RETURN_TRUE;
#else
    Py_RETURN_FALSE;
#endif
}

PyMethodDef methods[] = {
    {"linear", py_linear, METH_VARARGS, nullptr},
    {"attend", py_attend, METH_VARARGS, nullptr},
    {"decode", py_decode, METH_VARARGS, nullptr},
    {"top", py_top, METH_VARARGS, nullptr},
    {"head_step", py_head_step, METH_VARARGS, nullptr},
    {"head_top", py_head_top, METH_VARARGS, nullptr},
    {"move", py_move, METH_VARARGS, nullptr},
    {"scan", py_scan, METH_VARARGS, nullptr},
    {"runnable", py_runnable, METH_NOARGS, nullptr},
    {"threaded", py_threaded, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

#define TEXT_OF(name) #name
#define TEXT(name) TEXT_OF(name)
#define JOINED(a, b) a##b
#define JOIN(a, b) JOINED(a, b)

PyModuleDef definition = {PyModuleDef_HEAD_INIT, TEXT(SP_MODULE), nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC JOIN(PyInit_, SP_MODULE)() { return PyModule_Create(&definition); }
