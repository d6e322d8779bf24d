// The Python module of one instruction set. Its functions take keyword arguments only.
#include "bind_heads.h"
#include "bind_stack.h"

namespace {

// Read `buffer` and do nothing with it, each thread in `streams` places at once. No one-token pass can be faster.
PyObject* py_scan(Value arguments) {
    const Tensor buffer(arguments["buffer"]);
    const char* start = buffer.expect(Format::F32, {ANY});
    const Index lines = buffer.shape[0] * sizeof(float) / 64, streams = arguments["streams"].integer(1, 8);
    const int n_threads = read_threads(arguments);
    {
        WithoutGil unlocked;
        run_threads(n_threads, LANES, [&](Thread thread) {
            const Index length = lines / thread.n_threads / streams * 64;
            const char* first = start + thread.rank * streams * length;
            Bits seen = {};
            with_constant<8>(streams, [&](auto count) {
                constexpr int COUNT = decltype(count)::value;
                for (const char* at = first; at < first + length; at += 64) {
                    UNROLL for (int s = 0; s < COUNT; s++) {
                        __builtin_prefetch(at + s * length + LEAD, 0, 3);
                        seen |= read<Bits>(at + s * length);
                    }
                }
            });
            write(thread.scratch, seen);
        });
    }
    return none();
}

// The instruction sets that this CPU runs, best first. It is only safe to call this on the portable build.
PyObject* py_runnable(Value) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return Py_BuildValue("(sss)", "avx512", "avx2", "portable");
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return Py_BuildValue("(ss)", "avx2", "portable");
#endif
    return Py_BuildValue("(s)", "portable");
}

PyObject* py_threaded(Value) {
#ifdef _OPENMP
    return PyBool_FromLong(1);
#else
    return PyBool_FromLong(0);
#endif
}

template <PyObject* (*kernel)(Value)>
PyMethodDef method(const char* name) {
    return {name, (PyCFunction)(void (*)())entry<kernel>, METH_VARARGS | METH_KEYWORDS, nullptr};
}

PyMethodDef methods[] = {
    method<py_linear>("linear"),
    method<py_grouped_linear>("grouped_linear"),
    method<py_quantise>("quantise"),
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
    method<py_scan>("scan"),
    method<py_runnable>("runnable"),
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

PyMODINIT_FUNC JOIN(PyInit_, SP_MODULE)() { return PyModule_Create(&definition); }
